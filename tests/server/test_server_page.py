"""The chat page: how replies are shown, and that no text is lost."""

import errno
import os
import threading

import pytest
from selenium.webdriver.common.by import By
from support.browser import ENDLESS, WIDTH, Page, contents, stored
from support.pictures import drawn, opened
from support.serving import HI, KEY, serving
from support.stand_in_sensors import eventually

from mobile_llm.apps import chats
from mobile_llm.engine.vision import Vision
from mobile_llm.storage import data_dir

pytestmark = pytest.mark.slow
pytest_plugins = ["support.browser"]

MARKDOWN = """<think>A list, then code.</think>## Sorting in Python

There are **two** ways, and both are *stable*:

1. `sorted(items)` returns a new list.
2. `items.sort()` works in place.
   - It returns `None`.

```python
names = ["Wren", "ada", "Bo"]
print(sorted(names, key=str.casefold))
```

| Call | Takes | Copies |
|---|---|---|
| `sorted` | any iterable | yes |
| `sort` | a list | no |"""
MARKUP = """<img src=x onerror="window.ran=1"><script>window.ran=1</script>
[a](javascript:window.ran=1) ![b](http://site.invalid/b.png) snake_case_name 2 * 3 * 4 `<b>`"""


def test_a_reply_is_rendered_saved_and_there_after_a_reload(page):
    assert "key" not in page.driver.current_url
    page.ask("How do I sort?", MARKDOWN)
    assert page.texts("details p") == ["A list, then code."]
    assert page.texts(".text h2, .text strong, .text em") == ["Sorting in Python", "two", "stable"]
    assert page.texts("ol > li > ul > li") == ["It returns None."]
    assert page.texts("pre") == ['names = ["Wren", "ada", "Bo"]\nprint(sorted(names, key=str.casefold))']
    assert page.texts("tr:last-child td") == ["sort", "a list", "no"]
    assert eventually(
        lambda: page.texts("#status span")[-2:] == ["34°C", "76%"] and "tok/s" in page.texts("#status")[0]
    )
    assert page.driver.execute_script("return document.documentElement.scrollWidth") == WIDTH
    assert page.driver.get_log("browser") == []  # no breach of the policy, and no failed request

    [saved] = chats.recent()
    assert chats.load(saved.id).messages[1]["content"] == MARKDOWN.partition("</think>")[2]
    page.driver.refresh()
    assert eventually(lambda: page.texts(".text h2") == ["Sorting in Python"])


def test_markdown_as_models_write_it(page):
    page.ask("Hi", "Title\n===\n- a\n\t- b\n\n## End ##\n| Cost | N |\n|--|--:|\n| n log n | `a\\|b` |")
    assert page.texts(".text h1, .text h2, li li, td") == ["Title", "b", "End", "n log n", "a|b"]
    assert page.find("td:last-child").value_of_css_property("text-align") == "right"
    assert page.driver.get_log("browser") == []


def test_arithmetic_names_and_indentation_are_shown_as_written(page):
    for source in [
        "x**2 + y**2",
        "(a+b)**2 - (a-b)**2 and 2*3*4 and a*b + c*d",
        "f(*args, **kwargs) in __init__.py, snake_case_name",
        "def f(x):\n    if x:\n\t\treturn 1",
        "[a](javascript:x) [b](data:text/html,x) [c](/chats) [1]: source",
        "[1]: source",
    ]:
        assert page.rendered(source) == f"<p>{source}</p>"
    assert page.rendered("**Use x**2**, ***so***") == "<p><strong>Use x**2</strong>, <em><strong>so</strong></em></p>"
    assert page.rendered("3. a").startswith('<ol start="3">')
    assert page.rendered("a|b\n-|-\n1|2|surplus").count("surplus") == 1
    page.ask("    indented\nquestion", "Code:\n\n    if x:\n        y()\n\nfor a in b:\n    c()")
    assert page.texts("pre") == ["if x:\n    y()"]
    assert page.find(".text p:last-child").get_property("innerText") == "for a in b:\n    c()"
    assert contents()[0] == "    indented\nquestion"


def test_model_text_stays_text(page):
    page.ask("<b>Hi</b>", MARKUP)
    assert page.texts("main img, main script, main b, main em") == []
    assert page.texts(".user") == ["<b>Hi</b>"]
    assert MARKUP.splitlines()[0] in page.texts(".text")[0]
    assert [link.get_attribute("href") for link in page.driver.find_elements(By.TAG_NAME, "a")] == [
        "http://site.invalid/b.png"
    ]
    assert page.driver.execute_script("return window.ran") is None
    assert page.driver.get_log("browser") == []


def test_floods_of_marks_lose_no_text(page):
    script = """const [texts, done] = arguments;
        import("./markdown.js").then(({ element, markdown }) =>
            done(texts.map((text) => element("div", {}, markdown(text)).textContent.endsWith("end"))))"""
    floods = [
        mark * 20_000 + " end" for mark in ("> ", "- ", "[", "**a ", "_a ", "`a``", "#", "|-\n", "\n", " ", "~~a")
    ]
    assert page.driver.execute_async_script(script, floods) == [True] * len(floods)


def test_stop_keeps_what_was_written_and_try_again_replaces_it(page):
    page.begin_endless_reply(lambda: page.send("Go"))
    page.find("#stop").click()
    page.wait_for_reply()
    assert eventually(lambda: not page.served.server.jobs.running)
    assert page.texts(".text") == [contents()[1].strip()] and len(contents()[1]) < len(ENDLESS)
    page.driver.refresh()
    assert eventually(lambda: page.texts(".ending") == ["Stopped before its end"])

    page.served.llm.replies = ["Short."]
    page.find(".retry").click()
    assert eventually(lambda: page.texts(".text") == ["Short."] and page.texts(".ending") == [""])
    assert contents() == ["Go", "Short."]


def test_try_again_then_stop_leaves_the_finished_answer(page):
    page.ask("Go", "Finished.")
    page.begin_endless_reply(page.find(".retry").click)
    page.find("#stop").click()
    page.wait_for_reply()
    assert page.texts(".user, .text") == contents() == ["Go", "Finished."]
    assert "earlier one stays" in page.texts("#notice")[0]
    assert stored()[1]["alternatives"][0][0]["content"].startswith("w0 w1 w2 w3")


def test_a_reply_goes_on_through_a_reload(page):
    page.begin_endless_reply(lambda: page.send("Go"))
    page.driver.refresh()
    assert eventually(lambda: "w0 w1" in "".join(page.texts(".writing .text")))
    assert page.find("#stop").is_displayed()
    page.served.llm.executable.delay = 0
    page.wait_for_reply()
    assert contents() == ["Go", ENDLESS] and page.texts(".text") == [ENDLESS.strip()]


def test_a_question_with_no_first_token_is_there_after_a_reload(page):
    go_on = threading.Event()
    page.served.llm.replies = [lambda _: go_on.wait(60) and "Late."]
    try:
        page.send("Slow")
        assert eventually(lambda: page.texts(".user") == ["Slow"])
        assert contents() == ["Slow"]
        page.driver.refresh()
        assert eventually(lambda: page.texts(".user") == ["Slow"])
        page.find("#stop").click()
        page.wait_for_reply()
        assert (page.texts(".user"), page.draft, contents()) == (["Slow"], "", ["Slow"])
    finally:
        go_on.set()
    page.find(".retry").click()
    assert eventually(lambda: contents() == ["Slow", "Late."])


def test_each_chat_keeps_its_draft(page):
    page.find("#draft").send_keys("Half")
    page.driver.refresh()
    assert eventually(lambda: page.texts("#model") == ["scripted"]) and page.draft == "Half"
    page.ask("!", "ok")
    page.find("#draft").send_keys("Next")
    page.driver.refresh()
    assert eventually(lambda: page.texts(".said") == ["Half!"]) and page.draft == "Next"
    page.find("#new-chat").click()
    assert eventually(lambda: page.draft == "")
    page.find("#show-chats").click()
    assert eventually(lambda: page.find("#drawer").is_displayed())
    page.find("#chats .open").click()
    assert eventually(lambda: page.draft == "Next")

    chats.delete(chats.recent()[0].id)  # from elsewhere
    page.driver.refresh()
    assert eventually(lambda: "has been deleted" in page.texts("#notice")[0])
    page.ask("!", "ok")
    assert contents() == ["Next!", "ok"]


def test_a_failed_save_is_reported_until_it_is_made_up_for(page, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("mobile_llm.engine.saved.remove_all", lambda: None)  # the tests' cache is shared
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        page.ask("a", "one")
        page.ask("b", "two")
        page.driver.refresh()
        assert eventually(lambda: page.texts(".user, .text") == ["a", "one", "b", "two"])
        assert "not saved: No space left" in page.find("#unsaved").text and not chats.recent()
        assert [each["title"] for each in page.served.request("GET", "/chats").json()["chats"]] == ["a"]
    assert eventually(lambda: not page.find("#unsaved").is_displayed())
    assert contents() == ["a", "one", "b", "two"]


def test_a_server_that_has_gone_leaves_the_reply_marked_and_the_next_question_a_draft(page):
    page.begin_endless_reply(lambda: page.send("Go"))
    page.served.server.should_exit = True
    page.wait_for_reply()
    assert page.texts(".ending") == ["Stopped before its end"]
    page.send("More")
    assert eventually(lambda: "does not answer" in page.texts("#offline")[0])
    assert page.draft == "More"


def test_a_chat_from_the_terminal_goes_on_and_can_be_deleted(page):
    chat = chats.Chat("scripted", [*HI, {"role": "assistant", "content": "From the terminal."}])
    chats.save(chat)
    page.find("#show-chats").click()
    assert eventually(lambda: page.texts("#chats span") == ["Hi"])
    page.find("#chats .open").click()
    assert eventually(lambda: page.texts(".text") == ["From the terminal."])
    page.ask("More", "From the page.")
    assert "From the terminal." in page.served.llm.prompts[0]
    assert len(chats.load(chat.id).messages) == 4

    chats.remember_line("Hi", chat.id)
    page.find("#draft").send_keys("Private")
    page.find("#show-chats").click()
    assert eventually(lambda: page.find("#drawer").is_displayed())
    page.find("#chats .icon").click()
    page.driver.switch_to.alert.accept()
    assert eventually(lambda: not chats.recent() and not page.texts("article"))
    assert (data_dir() / "history").read_text() == ""
    assert eventually(lambda: page.driver.execute_script("return Object.keys(localStorage)") == ["key"])


def test_a_refused_message_goes_back_to_the_draft(page):
    page.driver.execute_script("document.getElementById('draft').value = '7'.repeat(3000)")
    page.send("!")
    assert eventually(lambda: "2048" in page.texts("#notice")[0])
    assert page.draft == "7" * 3000 + "!"
    assert page.texts("article") == []


def test_without_the_key_the_page_asks_for_it(page):
    page.driver.execute_script("localStorage.clear()")
    page.open(f"{page.served.url}/#key=wrong")
    assert eventually(lambda: page.find("#locked").is_displayed())
    page.find("#key").send_keys(KEY + "\n")
    assert eventually(lambda: page.texts("#model") == ["scripted"])
    assert not page.find("#locked").is_displayed()


def test_dark_mode_follows_the_system_and_can_be_switched(page):
    def is_dark():
        return int(page.find("body").value_of_css_property("background-color")[5:].split(",")[0]) < 128

    for scheme in ("dark", "light"):
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        page.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        assert is_dark() == (scheme == "dark")
    page.find("#show-chats").click()
    assert eventually(lambda: page.find("#drawer").is_displayed())
    page.find("#theme").click()
    page.driver.refresh()
    assert eventually(is_dark)


def test_a_photo_is_sent_followed_by_a_bar_and_there_after_a_reload(driver, tmp_path, monkeypatch):
    def is_shown():
        return driver.execute_script("return document.querySelector('.user img')?.naturalWidth") == 128

    # The prompt cache of an earlier run would have the photo, so that no tile were encoded.
    monkeypatch.setattr("mobile_llm.engine.saved.cache_dir", lambda: tmp_path / "cache")
    gate, encode = threading.Semaphore(1), Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda *given: gate.acquire(timeout=60) and encode(*given))
    drawn((128, 64)).save(tmp_path / "IMG.JPG")
    with serving(opened("idefics3", detail="auto"), max_tokens=4) as served:
        page = Page(driver, served)
        page.open(served.server.link)
        assert eventually(lambda: page.texts("#model") == ["idefics3"])
        assert page.find("#camera").get_attribute("capture") == "environment"
        page.find("#camera").send_keys(str(tmp_path / "IMG.JPG"))
        page.send("What is it?")
        bar = page.find("#looking progress")
        assert eventually(lambda: bar.is_displayed() and (bar.get_property("value"), bar.get_property("max")) == (1, 3))
        gate.release(2)
        page.wait_for_reply()
        assert not bar.is_displayed()
        driver.refresh()
        assert eventually(is_shown)
        driver.get("about:blank")
