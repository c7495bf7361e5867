"""The chat page in headless Chromium, at a phone's size."""

import time

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from support.programs import need
from support.serving import scripted
from support.stand_in_sensors import Scripted, eventually

from mobile_llm.apps import chats
from mobile_llm.power.readings import Readings
from mobile_llm.power.sensors import Sensors

WIDTH, HEIGHT = 390, 800
DOUBLE_TAP = 0.4  # seconds within which the page takes a second tap for a slip
ENDLESS = "".join(f"w{number} " for number in range(400))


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
        before = len(self.texts("article"))
        self.send(text)
        assert eventually(lambda: len(self.texts("article")) > before)
        self.wait_for_reply()

    def wait_for_reply(self):
        assert eventually(lambda: self.find("#send").is_displayed())

    def begin_endless_reply(self, action):
        self.served.llm.replies, self.served.llm.executable.delay = [ENDLESS], 0.02
        action()
        assert eventually(lambda: "w3 " in "".join(self.texts(".writing .text")))
        time.sleep(DOUBLE_TAP)

    @property
    def draft(self):
        return self.find("#draft").get_property("value")

    def rendered(self, source):
        script = """const [source, done] = arguments;
            import("./markdown.js").then(({ element, markdown }) =>
                done(element("div", {}, markdown(source)).innerHTML))"""
        return self.driver.execute_async_script(script, source)


def stored():
    [summary] = chats.recent()
    return chats.load(summary.id).messages


def contents():
    return [message["content"] for message in stored()]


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
