"""The trained SmolVLM-256M, on drawn pictures."""

import re

import pytest
from PIL import Image, ImageDraw, ImageFont
from support.pictures import saved

from mobile_llm import LLM
from mobile_llm.images.picture import ORIENTATION
from mobile_llm.images.sources import with_pictures

pytestmark = pytest.mark.slow


@pytest.fixture
def ask(peer):
    def ask(question, data):
        return llm.chat([{"role": "user", "content": with_pictures(question, [data])}], **options).read().lower()

    options = {"temperature": 0, "max_tokens": 16}
    with LLM(peer / "models/smolvlm-Q8_0.gguf", device="cpu") as llm:
        yield ask


def written(text, size=(640, 360), at=(40, 130), height=80, mode="RGB"):
    image = Image.new(mode, size, "white" if mode == "RGB" else 0)
    ImageDraw.Draw(image).text(at, text, "black", ImageFont.load_default(height))
    return image


def discs(count, colour):
    image = Image.new("RGB", (512, 512), "white")
    for left in range(20, 120 * count, 120):
        ImageDraw.Draw(image).ellipse([left, 200, left + 100, 300], colour)
    return saved(image)


def test_it_is_right_about_words_colours_and_counts(ask):
    for word in ("harbour", "lemon 42"):
        assert word in ask("What does the text say?", saved(written(word), "JPEG"))
    for colour in ("red", "green", "blue"):
        assert colour in ask("What colour is the circle?", discs(1, colour))
    for count in (2, 3, 4):  # it calls one circle ten, in transformers too
        assert re.findall(r"\d+", ask("How many circles are there?", discs(count, "red"))) == [str(count)]


def test_it_reads_pictures_as_phones_save_them(ask):
    sideways = written("window").transpose(Image.Transpose.ROTATE_90)
    sideways.getexif()[ORIENTATION] = 6
    assert "window" in ask("What does the text say?", saved(sideways, "JPEG", exif=sideways.getexif()))
    assert "garden" in ask("What does the text say?", saved(written("garden", mode="RGBA")))
    assert "7305" in ask("What does the text say?", saved(written("ticket 7305", (1080, 7000), (60, 6000), 48)))
