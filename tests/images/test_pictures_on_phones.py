"""The projectors on both vendors' kernels, under tools/as_phone.py."""

import pytest
from kernels.test_on_phones import pytestmark, run_as  # noqa: F401


@pytest.mark.parametrize("phone", ["adreno-740", "mali-g715"])
def test_each_projector_matches_transformers(phone, tmp_path):
    run_as(phone, "those_of_transformers and gpu", tmp_path, under="tests/images/test_projectors.py")
