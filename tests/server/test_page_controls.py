"""The chat page's controls, and what fingers, second tabs and a frozen server do to them."""

import asyncio
import threading
import time

import pytest
from selenium.webdriver.support.select import Select
from support.browser import DOUBLE_TAP, ENDLESS, HEIGHT, WIDTH, contents, stored
from support.scripted import scripted_llm
from support.serving import KEY
from support.stand_in_sensors import eventually

from mobile_llm.apps import chats

pytestmark = pytest.mark.slow
pytest_plugins = ["support.browser"]

# Two taps on one spot, whatever is there at each moment.
TAP_TWICE = """const [selector, done] = arguments;
    const { x, y, width, height } = document.querySelector(selector).getBoundingClientRect();
    const tap = () => document.elementFromPoint(x + width / 2, y + height / 2).closest("button")?.click();
    tap();
    const began = performance.now();
    setTimeout(() => (performance.now() - began < 300 && tap(), done()), 200);"""


def test_a_double_tap_is_one_send_and_one_stop(page):
    page.served.llm.replies, page.served.llm.executable.delay = [ENDLESS], 0.02
    page.find("#draft").send_keys("Count")
    page.driver.execute_async_script(TAP_TWICE, "#send")
    assert eventually(lambda: "w9 " in "".join(page.texts(".writing .text")))
    page.find("#draft").send_keys("not yet")
    page.driver.execute_async_script(TAP_TWICE, "#stop")
    page.wait_for_reply()
    time.sleep(DOUBLE_TAP)
    assert (len(stored()), page.draft, len(page.served.llm.prompts)) == (2, "not yet", 1)


def test_the_menu_tapped_twice_lists_each_chat_once_and_can_be_searched(page):
    for text in ("rivers", "hills"):
        chats.save(
            chats.Chat("scripted", [{"role": "user", "content": text}, {"role": "assistant", "content": text[::-1]}])
        )
    page.driver.execute_script("const menu = document.getElementById('show-chats'); menu.click(); menu.click()")
    assert eventually(lambda: page.find("#drawer").is_displayed())
    assert sorted(page.texts("#chats span")) == ["hills", "rivers"]
    page.find("#search").send_keys("SREVIR")
    assert eventually(lambda: page.texts("#chats span") == ["rivers"])


def test_hebrew_with_a_latin_word_runs_from_right_to_left(page):
    page.driver.execute_script("document.getElementById('draft').value = 'שלום Python עולם'")
    page.ask("", "שלום Python עולם\n\n- אחת two\n\nPlain English")
    script = """const node = document.querySelector(arguments[0]).firstChild;
        const left = (at) => { const range = new Range(); range.setStart(node, at); range.setEnd(node, at + 1);
            return range.getBoundingClientRect().left; };
        return left(0) > left(node.length - 1)"""
    selectors = (".said", ".text p", ".text li p", ".text > p:last-child")
    assert [page.driver.execute_script(script, each) for each in selectors] == [True, True, True, False]


@pytest.mark.parametrize("secure", [True, False], ids=["localhost", "plain_http"])
def test_a_block_of_code_is_copied_alone(page, secure):
    page.ask("Code", "Try:\n\n```python\nif a:\n    b()\n```\n\nDone.")
    watching = """window.copied = [];
        const clipboard = arguments[0] ? { writeText: async (text) => copied.push(text) } : undefined;
        Object.defineProperty(navigator, "clipboard", { value: clipboard });
        document.addEventListener("copy", () => copied.push(document.activeElement.value));"""
    page.driver.execute_script(watching, secure)
    page.find(".code .copy").click()
    assert eventually(lambda: page.driver.execute_script("return copied") == ["if a:\n    b()"])


def test_a_wrong_key_is_named_a_link_is_taken_and_a_good_key_is_kept(page):
    page.open(f"{page.served.url}/#key=old")
    assert eventually(lambda: "old key" in page.find("#notice").text)
    assert page.driver.execute_script("return localStorage.getItem('key')") == KEY

    page.driver.execute_script("localStorage.clear()")
    page.driver.refresh()
    assert eventually(lambda: page.find("#key").is_displayed())
    page.find("#key").send_keys("wrong\n")
    assert eventually(lambda: "not this server's key" in page.find("#wrong-key").text)
    page.find("#key").clear()
    page.find("#key").send_keys(f"{page.served.server.link}\n")
    assert eventually(lambda: page.texts("#model") == ["scripted"] and not page.find("#key").is_displayed())


def test_two_tabs_share_one_chat_and_are_told_of_its_deletion(page):
    page.ask("one", "1")
    [summary] = chats.recent()
    list(page.served.request("POST", "/chats", json={"id": summary.id, "question": "two"}).iter_lines())
    page.ask("three", "3")
    assert contents()[::2] == page.texts(".said") == ["one", "two", "three"]

    page.served.request("DELETE", f"/chats/{summary.id}")
    page.send("four")
    assert eventually(lambda: "deleted" in page.find("#notice").text)
    assert (chats.recent(), page.draft, page.texts("article")) == ([], "four", [])


def test_a_frozen_server_is_noticed_stop_works_and_the_notice_clears(page, monkeypatch):
    thaw, sleep = threading.Event(), asyncio.sleep
    page.begin_endless_reply(lambda: page.send("Count"))

    async def freezing(seconds):
        thaw.wait(120)  # on the server's only loop
        await sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", freezing)
    try:
        assert eventually(lambda: page.find("#offline").is_displayed())
        page.find("#stop").click()
        page.wait_for_reply()
    finally:
        thaw.set()
    assert eventually(lambda: not page.find("#offline").is_displayed() and not page.served.jobs.running)
    assert eventually(
        lambda: [each.strip() for each in page.texts(".text")] == [each.strip() for each in contents()[1:2]] != []
    )
    assert stored()[1]["finish_reason"] == "cancelled"


def test_a_full_context_is_named(page):
    page.served.llm.executable.delay = 0
    page.ask("Go", "x " * 2000)
    assert page.texts(".ending") == ["Cut: the context is full"]


def test_the_end_of_the_chat_stays_in_sight_when_the_keyboard_opens(page):
    page.ask("Go", "line\n\n" * 40)
    late_event = "document.querySelector('main').dispatchEvent(new Event('scroll'))"
    page.driver.execute_script(f"document.body.style.height = '{HEIGHT // 2}px'; {late_event}")
    gap = "const all = document.querySelector('main'); return all.scrollHeight - all.scrollTop - all.clientHeight"
    assert eventually(lambda: page.driver.execute_script(gap) < 2)
    assert page.driver.execute_script("return document.documentElement.scrollWidth") == WIDTH


def test_an_earlier_question_is_edited_and_every_version_can_be_shown(page):
    page.ask("first", "a")
    page.ask("second", "b")
    page.served.llm.replies = ["c"]
    page.find(".edit").click()
    page.find(".editor textarea").send_keys("!")
    page.find(".editor .confirm").click()
    assert eventually(lambda: page.texts(".said, .text") == ["first!", "c"] and page.texts(".versions"))
    page.served.llm.replies = ["d"]
    page.find(".retry").click()
    assert eventually(lambda: page.texts(".text, .assistant .versions") == ["d", "2 versions"])
    page.find(".assistant .earlier").click()
    assert eventually(lambda: page.texts(".text") == ["c"])
    page.find(".user .earlier").click()
    assert eventually(lambda: page.texts(".said, .text") == ["first", "a", "second", "b"])
    assert contents() == ["first", "a", "second", "b"]


def test_the_model_the_system_message_and_settings_take_effect_and_are_kept(page):
    other = scripted_llm("0123456789")
    other.name = "other"
    page.served.server.models.add(other)

    def change(model=None, **fields):
        page.find("#show-settings").click()
        assert eventually(lambda: page.find("#settings").is_displayed())
        if model:
            Select(page.find("[name=model]")).select_by_visible_text(model)
        for name, value in fields.items():
            page.find(f"[name={name}]").clear()
            page.find(f"[name={name}]").send_keys(value)
        page.find("#options .confirm").click()
        assert eventually(lambda: not page.find("#settings").is_displayed())

    change("other", system="Be brief.", max_tokens="8")
    page.ask("Hi")
    assert contents() == ["Be brief.", "Hi", "01234567"] and "Be brief." in other.prompts[0]
    change(max_tokens="", title="Greetings")
    page.driver.refresh()
    assert eventually(lambda: page.texts("#model") == ["other"] and len(page.texts("article")) == 3)
    page.ask("Again")
    assert (contents()[-1], chats.recent()[0].title) == ("0123456789", "Greetings")


def test_it_can_be_added_to_the_home_screen(page):
    found = page.driver.execute_cdp_cmd("Page.getAppManifest", {})
    assert not found["errors"] and '"standalone"' in found["data"]
    assert page.served.request("GET", "/icon.svg").headers["content-type"] == "image/svg+xml"
