"""A plugin: `says(*replies)` gives a server, shared by the module, whose model will say those."""

import pytest
from support.serving import scripted


@pytest.fixture(scope="module")
def shared():
    with scripted() as served:
        yield served


@pytest.fixture
def says(shared):
    def script(*replies):
        shared.llm.replies, shared.llm.prompts = list(replies), []
        return shared

    return script
