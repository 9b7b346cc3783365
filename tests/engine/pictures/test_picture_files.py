"""Pictures as people save and send them, and what is refused."""

import base64
import textwrap
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from tests.support.tiny_picture_models import draw, png_chunk, png_header, saved, url_part
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.pictures import decoding
from tokenplane_engine.pictures.parts import read_part
from tokenplane_engine.pictures.picture import Picture

NOISE = draw(24, 40)
RED, WHITE = (200, 30, 60), (255, 255, 255)
SCAN = b"\xff\xda\x00\x08\x01\x01\x00\x00\x3f\x00"
"""The header of a JPEG's scan of one component."""


def pixels(part):
    picture = read_part(part)
    picture.check_data()
    decoded = np.asarray(picture.decode())
    assert decoded.shape == (picture.height, picture.width, 3)
    return decoded


def with_chunks(chunks):
    """A PNG with more chunks after its header."""
    data = saved(NOISE)
    return data[:33] + chunks + data[33:]


def flat(mode, colour):
    return Image.new(mode, (16, 8), colour)


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


ANIMATED = {"save_all": True, "append_images": [flat("RGB", "blue")]}
PALETTE = flat("RGB", RED).quantize()


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        pytest.param(saved(flat("RGB", RED), "JPEG", quality=98), RED, id="jpeg"),
        pytest.param(saved(flat("RGB", RED), "JPEG", quality=98, progressive=True), RED, id="progressive"),
        pytest.param(saved(flat("RGB", RED), "JPEG", quality=98) + b"a phone's video", RED, id="motion photo"),
        pytest.param(saved(flat("RGB", RED), "MPO", quality=98, **ANIMATED), RED, id="mpo"),
        pytest.param(saved(flat("RGB", RED), "JPEG", quality=98, exif=b"Exif\0\0junk"), RED, id="damaged exif"),
        pytest.param(saved(flat("CMYK", (55, 225, 195, 0)), "JPEG", quality=98), RED, id="cmyk"),
        pytest.param(saved(flat("L", 77), "JPEG"), (77, 77, 77), id="grey"),
        pytest.param(saved(flat("I;16", 77 * 257)), (77, 77, 77), id="16 bits"),
        pytest.param(saved(flat("1", 1)), WHITE, id="1 bit"),
        pytest.param(saved(flat("RGBA", (0, 0, 0, 0))), WHITE, id="transparent"),
        pytest.param(saved(flat("LA", (0, 51))), (204, 204, 204), id="translucent grey"),
        pytest.param(saved(flat("RGB", RED), transparency=RED), WHITE, id="colour key"),
        pytest.param(saved(PALETTE), RED, id="palette"),
        pytest.param(saved(PALETTE, "GIF", transparency=0), WHITE, id="transparent gif"),
        pytest.param(saved(flat("RGB", RED), "GIF", **ANIMATED), RED, id="animated gif"),
        pytest.param(saved(flat("RGB", RED), "PNG", **ANIMATED), RED, id="animated png"),
        pytest.param(saved(flat("RGB", RED), "WEBP", lossless=True, **ANIMATED), RED, id="animated webp"),
        pytest.param(saved(flat("RGBA", (9, 9, 9, 0)), "WEBP"), WHITE, id="transparent webp"),
    ],
)
def test_each_kind_of_file_gives_its_colour(data, colour):
    np.testing.assert_allclose(pixels(url_part(data)), np.broadcast_to(colour, (8, 16, 3)), atol=2)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_turned_upright_as_pillow_turns_it(format, tmp_path):
    for orientation in range(1, 9):
        (tmp_path / "photo").write_bytes(data := saved(NOISE, format, exif=exif_of(orientation)))
        with Image.open(tmp_path / "photo") as image:
            found = pixels({"type": "image_pil", "image_pil": image})
            expected = ImageOps.exif_transpose(image)
        np.testing.assert_array_equal(pixels(url_part(data)), expected)
        np.testing.assert_array_equal(found, expected)


def test_exif_data_after_a_pngs_pixels_counts():
    data = saved(NOISE)
    data = data[:-12] + png_chunk(b"eXIf", exif_of(3).tobytes()[6:]) + data[-12:]
    np.testing.assert_array_equal(pixels(url_part(data)), np.asarray(NOISE)[::-1, ::-1])


def test_a_pillow_image_may_change_after_it_is_read():
    image = NOISE.copy()
    picture = Picture.of_image(image)
    image.paste("red", (0, 0, 9, 9))
    assert picture == Picture.of_image(NOISE) != Picture.of_image(image)
    np.testing.assert_array_equal(picture.decode(), NOISE)


def test_a_data_url_is_read_however_a_client_spells_it():
    data = saved(NOISE)
    text = base64.b64encode(data).decode()
    for url in (
        "DATA:image/jpeg;BASE64," + text,
        "data:;base64," + text.rstrip("="),
        "data:image/png;charset=utf-8;base64," + "\r\n".join(textwrap.wrap(text, 76)) + "\n",
        "data:image/png;base64," + base64.urlsafe_b64encode(data).decode(),
        "data:image/png;base64," + quote(text, safe=""),
    ):
        np.testing.assert_array_equal(pixels({"type": "image_url", "image_url": url}), NOISE)


def test_no_file_is_opened_and_no_error_repeats_the_url(tmp_path):
    NOISE.save(path := tmp_path / "private.png")
    for url in (str(path), path.as_uri(), "private.png"):
        with pytest.raises(UnsupportedError, match="only a data: URL") as caught:
            read_part({"type": "image_url", "image_url": {"url": url}})
        assert "private" not in str(caught.value)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused(format):
    data = saved(NOISE, format)
    for length in (0, 5, 30, len(data) // 2, len(data) - 60):
        with pytest.raises(InvalidInputError, match=r"not a whole JPEG|cut short"):
            pixels(url_part(data[:length]))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_picture_or_a_refusal(format):
    random = np.random.default_rng(0)
    refusals = 0
    for _ in range(40):
        data = bytearray(saved(NOISE, format))
        for place in random.integers(200, size=3):
            data[place] = random.integers(256)
        try:
            read_part(url_part(bytes(data))).check_data()
        except InvalidInputError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize(
    ("part", "named"),
    [
        (url_part(png_header(8200, 8200)), "8200 x 8200, and the limit is 67,108,864 pixels"),
        (url_part(png_header(40_000, 1)), "32,768 on a side"),
        (url_part(png_header(100_000, 100_000)), "limit of 67,108,864 pixels"),
        (url_part(saved(NOISE, "JPEG", progressive=True) + SCAN * 200), "over 200 scans"),
        (url_part(saved(NOISE, "JPEG") + SCAN * 200), "over 200 scans"),
        (url_part(with_chunks(png_chunk(b"iCCP", b"a\0\0" + zlib.compress(bytes(99))) * 9)), "over 8 colour profiles"),
        *[(url_part(saved(NOISE, format)), "JPEG, PNG, WebP or GIF") for format in ("BMP", "TIFF", "EPS")],
        (url_part(b"<svg xmlns='http://www.w3.org/2000/svg'/>"), "JPEG, PNG, WebP or GIF"),
        (url_part(NOISE, detail="blurred"), "detail must be"),
        ({"type": "image_url", "image_url": "data:image/png;base64,é!"}, "not valid base64"),
        ({"type": "image_url", "image_url": "data:image/png,abc"}, "must start like"),
        ({"type": "image_url", "image_url": {}}, "image_url must be"),
        ({"type": "image_pil", "image_pil": "photo.png"}, "must be a PIL image, not a str"),
        ({"type": "image_pil", "image_pil": Image.new("RGB", (0, 4))}, "no pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_picture_is_refused_before_it_is_decoded(part, named):
    with pytest.raises((InvalidInputError, UnsupportedError), match=named):
        read_part(part)


def test_a_film_after_a_jpeg_is_not_taken_for_its_scans():
    photo = saved(NOISE, "JPEG", progressive=True)
    np.testing.assert_array_equal(pixels(url_part(photo + b"\xff\xda film" * 300)), pixels(url_part(photo)))


def test_a_file_in_very_many_pieces_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_READS", 100)
    pixels(url_part(with_chunks(png_chunk(b"prVt", b"") * 10)))
    with pytest.raises(UnsupportedError, match="too many small pieces"):
        pixels(url_part(with_chunks(png_chunk(b"prVt", b"") * 100)))


def test_only_two_large_pictures_are_checked_at_once_and_a_small_one_does_not_wait(monkeypatch):
    monkeypatch.setattr(decoding, "_LARGE_PIXELS", 200)
    large, small = Picture.of_file(saved(NOISE)), Picture.of_file(saved(flat("RGB", RED)))
    started, may_end = threading.Semaphore(0), threading.Event()

    def load(image):
        if image.size == NOISE.size:
            started.release()
            may_end.wait(60)

    monkeypatch.setattr(ImageFile.ImageFile, "load", load)
    with ThreadPoolExecutor(3) as threads:
        checks = [threads.submit(large.check_data) for _ in range(3)]
        begun = [started.acquire(timeout=seconds) for seconds in (60, 60, 0.05)]
        small.check_data()
        is_any_done = any(check.done() for check in checks)
        may_end.set()
    assert (begun, is_any_done) == ([True, True, False], False)
