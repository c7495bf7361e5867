"""Tests that need a program which a desktop may lack."""

import os
import shutil

import pytest


def need(program):
    """The program's path. Without it the test is skipped, but fails where CI=true, so that nothing goes unrun there."""
    if path := shutil.which(program):
        return path
    if os.environ.get("CI") == "true":
        pytest.fail(f"{program} is not installed")
    pytest.skip(f"{program} is not installed")
