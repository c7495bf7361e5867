"""Documents in the chat page, in headless Chromium."""

import pytest
from support.stand_in_sensors import eventually

pytestmark = pytest.mark.slow
pytest_plugins = ["support.browser"]


def test_a_long_document_is_attached_and_its_sources_are_listed(page, tmp_path):
    (tmp_path / "<b>house.md").write_text("Plain weather today.\n" * 400 + "The spare key is in the shed.\n")
    page.find("#picker").send_keys(str(tmp_path / "<b>house.md"))
    assert eventually(lambda: "<b>house.md" in "".join(page.texts("#attached li")))
    page.ask("Where is the key?", "In the shed.")
    assert "The spare key" in page.served.llm.prompts[0] and page.texts("#attached li") == []
    assert page.texts(".sources li")[0].startswith("<b>house.md, lines") and "passages" in page.find("#notice").text
