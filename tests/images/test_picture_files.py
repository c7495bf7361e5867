"""Pictures as phones save them, and those that must be refused."""

import base64
import contextlib
import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps, features
from support.pictures import drawn, saved

from mobile_llm.errors import MobileLLMError
from mobile_llm.images import picture, sources
from mobile_llm.images.picture import Picture
from mobile_llm.images.tiles import pages, whole

SMOOTH = drawn((9, 6)).resize((96, 64), Image.BICUBIC)


def seen(data, size=None):
    opened = Picture(data)
    return opened.tiles([((0, 0, *opened.size), whole(size or opened.size))], "bicubic")[0].astype(int)


def difference(pixels, image):
    return np.abs(pixels - np.asarray(image.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_by_its_tag(format, orientation):
    tagged = SMOOTH.copy()
    tagged.getexif()[picture.ORIENTATION] = orientation
    data = saved(SMOOTH, format, exif=tagged.getexif(), quality=98)
    assert difference(seen(data), ImageOps.exif_transpose(tagged)) < 4


@pytest.mark.parametrize(
    ("format", "mode"),
    [
        *[("JPEG", mode) for mode in ("L", "CMYK")],
        *[("PNG", mode) for mode in ("1", "L", "LA", "P", "RGBA")],
        *[(format, "RGB") for format in ("WEBP", "BMP", "AVIF")],
        ("GIF", "P"),
    ],
)
def test_every_format_and_mode_gives_its_colours(format, mode):
    if format == "AVIF" and not features.check("avif"):
        pytest.skip("this Pillow has no AVIF")
    image = SMOOTH.convert(mode)
    assert difference(seen(saved(image, format, quality=98)), image) < 4


def test_sixteen_bit_grey_is_scaled():
    grey = SMOOTH.convert("L")
    assert difference(seen(saved(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257))), grey) < 1


@pytest.mark.parametrize("format", ["PNG", "WEBP", "GIF"])
def test_what_is_transparent_is_white(format):
    image = Image.new("RGBA", (8, 8), (0, 0, 0, 0))
    image.paste((200, 0, 0, 255), (0, 0, 4, 8))
    pixels = seen(saved(image, format, lossless=True))
    assert (pixels[0, 0].tolist(), pixels[0, 7].tolist()) == ([200, 0, 0], [255, 255, 255])


@pytest.mark.parametrize("format", ["GIF", "WEBP", "MPO"])
def test_the_first_frame_counts(format):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert difference(seen(saved(red, format, save_all=True, append_images=[blue])), red) < 3


def test_broken_tags_are_passed_over():
    assert difference(seen(saved(SMOOTH, "JPEG", exif=b"Exif\0\0nonsense", quality=98)), SMOOTH) < 4


@pytest.mark.slow
def test_two_hundred_megapixels_are_decoded_small(monkeypatch):
    grey, decoded, rgb = SMOOTH.convert("L"), [], picture._rgb
    monkeypatch.setattr(picture, "_rgb", lambda image: decoded.append(image.size) or rgb(image))
    data = saved(grey.resize((16320, 12240), Image.NEAREST), "JPEG")
    assert difference(seen(data, (1024, 768)), grey.resize((1024, 768), Image.NEAREST)) < 2
    assert decoded == [(2040, 1530)]


def test_a_long_screenshot_is_cut_into_pages_that_cover_it():
    assert pages((1080, 2400), "high") == [(0, 0, 1080, 2400)]
    assert pages((1080, 9000), "low") == [(0, 0, 1080, 9000)]
    boxes = pages((1080, 9000), "auto")
    assert boxes == [(0, 0, 1080, 3032), (0, 3000, 1080, 6032), (0, 6000, 1080, 9000)]
    long = Image.fromarray(np.repeat(np.uint8([10, 120, 230]), 3000)[:, None].repeat(1080, axis=1))
    tiles = Picture(saved(long, "JPEG")).tiles([(box, whole((20, 20))) for box in boxes], "bilinear")
    assert [tile[10, 10, 0] for tile in tiles] == [10, 120, 230]


def png_claiming(width, height):
    data = bytearray(saved(SMOOTH))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"BMW is a make of car", "not a picture"),
        (png_claiming(60000, 60000), "60000 x 60000 pixels"),
        (b"GIF89a\xff\xff\xff\xff" + saved(SMOOTH, "GIF")[10:], "pixels"),
        *[(saved(SMOOTH, format)[:300], "damaged") for format in ("JPEG", "PNG", "WEBP", "GIF")],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(data, cause):
    with pytest.raises(MobileLLMError, match=f"^a.JPG .*{cause}"):
        Picture(data, "a.JPG").check()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP"])
def test_a_mangled_file_is_read_or_refused(format):
    rng, data = np.random.default_rng(0), np.frombuffer(saved(SMOOTH.resize((16, 16)), format), np.uint8)
    for _ in range(100):
        mangled = data.copy()
        mangled[rng.integers(min(len(data), 200), size=2)] = rng.integers(256, size=2)
        with contextlib.suppress(MobileLLMError):
            assert seen(mangled.tobytes(), (4, 4)).shape == (4, 4, 3)


def test_heic_without_a_decoder_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MobileLLMError, match=r"is HEIC.*pillow-heif"):
        Picture(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")


def test_heic_is_read_where_a_decoder_is_installed(tmp_path):
    heif = pytest.importorskip("pillow_heif")
    heif.from_pillow(SMOOTH).save(tmp_path / "a.heic", quality=98)
    assert difference(seen((tmp_path / "a.heic").read_bytes()), SMOOTH) < 4


def test_a_data_url_is_read_as_apps_write_it():
    data = saved(SMOOTH)
    for payload in (base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")):
        assert sources.read("DATA:image/jpg;charset=utf-8;base64," + payload.decode(), "It") == data


def test_a_string_never_names_a_file(tmp_path):
    (path := tmp_path / "a.png").write_bytes(saved(SMOOTH))
    assert sources.read(path, "It") == saved(SMOOTH)
    for url in (str(path), path.as_uri(), "https://example.invalid/a.png"):
        with pytest.raises(MobileLLMError, match="not a base64 data: URL"):
            sources.read(url, "It")
