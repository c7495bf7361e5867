"""The chat page in headless Chromium, at a phone's size."""

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from support.programs import need
from support.serving import HI, KEY, scripted
from support.stand_in_sensors import Scripted, eventually

from mobile_llm.apps import chats
from mobile_llm.power.readings import Readings
from mobile_llm.power.sensors import Sensors

pytestmark = pytest.mark.slow

WIDTH, HEIGHT = 390, 800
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


class Page:
    def __init__(self, driver, served):
        self.driver, self.served = driver, served

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.driver.execute_script(script, selector)

    def open(self, url):
        self.driver.get("about:blank")
        self.driver.get(url)

    def send(self, text):
        self.find("#draft").send_keys(text)
        self.find("#send").click()

    def ask(self, text, *replies):
        self.served.llm.replies = replies
        self.send(text)
        self.wait_for_reply()

    def wait_for_reply(self):
        assert eventually(lambda: self.find("#send").is_displayed())


@pytest.fixture(scope="module")
def driver():
    options = webdriver.ChromeOptions()
    options.binary_location = need("chromium")
    for argument in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--disable-background-networking"):
        options.add_argument(argument)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    metrics = {"width": WIDTH, "height": HEIGHT, "pixelRatio": 2, "touch": True}
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": metrics})
    with webdriver.Chrome(options, webdriver.ChromeService(need("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def page(driver):
    with scripted(delay=0.002, speculate=False, context=2048) as served:
        served.llm.governor.sensors = Sensors([Scripted(Readings(battery_temp=34.2, battery_percent=76))])
        served.llm.governor.sensors.settled()
        page = Page(driver, served)
        driver.get_log("browser")
        page.open(served.server.link)
        assert eventually(lambda: page.texts("#model") == ["scripted"])
        yield page
        driver.get("about:blank")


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
    page.served.llm.replies = ["word " * 2000]
    page.served.llm.backend.delay = 0.02
    page.send("Go")
    assert eventually(lambda: "word" in "".join(page.texts(".text")))
    reply = page.served.worker.running.replies[0]
    tab = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    assert eventually(chats.recent)  # saved as the page is hidden
    page.driver.close()
    page.driver.switch_to.window(tab)
    page.find("#stop").click()
    page.wait_for_reply()
    assert eventually(lambda: reply.finish_reason == "cancelled")
    [saved] = chats.recent()
    assert chats.load(saved.id).messages[1]["content"].startswith("word")

    page.served.llm.replies = ["Short."]
    page.find(".retry").click()
    page.wait_for_reply()
    assert [message["content"] for message in chats.load(saved.id).messages] == ["Go", "Short."]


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

    page.find("#show-chats").click()
    assert eventually(lambda: page.find("#drawer").is_displayed())
    page.find("#chats .icon").click()
    page.driver.switch_to.alert.accept()
    assert eventually(lambda: not chats.recent() and not page.texts("article"))


def test_a_refused_message_goes_back_to_the_draft(page):
    page.driver.execute_script("document.getElementById('draft').value = '7'.repeat(3000)")
    page.ask("!", "")
    assert "2048" in page.texts("#notice")[0]
    assert page.find("#draft").get_property("value") == "7" * 3000 + "!"
    assert page.texts("article") == []


def test_without_the_key_the_page_asks_for_it(page):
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
