"""Images that would come out blank, and damage that touches no pixel."""

import re
import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from tests.inference.media.test_images import pixels, refusal, saved, shape_on
from tests.support.harness import put
from tests.support.media import ffmpeg

_Y, _X = np.mgrid[:96, :128]
PHOTO = np.dstack([2 * _X, 2.6 * _Y, 127 + 127 * np.sin(_X * _Y / 200)]).astype(np.uint8)
GRAY = PHOTO[..., 0].astype(np.float32)


def is_seen(data, expected=PHOTO):
    found = pixels(data)[:, 10:]
    wanted = np.broadcast_to(np.atleast_3d(expected)[:, 10:], found.shape)
    return np.ptp(found) > 120 and np.corrcoef(found.ravel(), wanted.ravel())[0, 1] > 0.98


def test_an_alpha_channel_that_is_not_used_hides_nothing():
    rows = np.dstack([PHOTO[::-1, :, ::-1], np.zeros_like(PHOTO[..., 0])]).tobytes()
    header = struct.pack("<IiiHHII16x", 124, 128, 96, 1, 32, 3, len(rows))
    header += struct.pack("<4I4s64x", 0xFF0000, 0xFF00, 0xFF, 0xFF000000, b"BGRs")
    assert is_seen(b"BM" + struct.pack("<I4xI", 138 + len(rows), 138) + header + rows)
    for alpha in (0, 1):
        image = Image.fromarray(PHOTO)
        image.putalpha(alpha)
        assert all(is_seen(saved(image, format)) for format in ("PNG", "TIFF"))


def test_a_white_shape_on_nothing_is_seen_on_black():
    data = saved(shape_on("RGBA", (255, 255, 255, 0), (255, 255, 255, 255)))
    assert np.array_equal(pixels(data), shape_on("RGB", "black", (255, 255, 255)))


@pytest.mark.parametrize(
    ("values", "edge", "tags"),
    [
        (GRAY, -9999, {42113: "-9999"}),
        (GRAY, -9999, {}),
        (GRAY, -3.4e38, {}),
        (GRAY, np.nan, {42113: "nan"}),
        (290 + GRAY / 25, 290, {}),
        ((30_000 + GRAY).astype(np.uint16), 0, {}),
        ((4 * GRAY).astype(np.uint16), 65_535, {}),
        ((GRAY - 100).astype(np.int32), -32_768, {}),
    ],
)
def test_gray_that_uses_little_of_its_range_is_stretched(values, edge, tags):
    values = values.copy()
    values[:, :10] = edge
    assert is_seen(saved(Image.fromarray(values), "TIFF", tiffinfo=tags), GRAY)


@pytest.mark.parametrize("extension", ["png", "tiff", "ppm", "jp2"])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_so_is_colour(tmp_path, extension, bits):
    values = PHOTO.astype("<u2") << bits - 8
    values[0, 0] = 65_535
    raw = put(tmp_path / "raw", values.tobytes())
    assert is_seen(
        ffmpeg(extension, "-f", "rawvideo", "-pix_fmt", "rgb48le", "-s", "128x96", "-i", raw)
    )


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}])
def test_a_jpeg_needs_its_pixels_and_not_its_end_marker(options):
    whole = saved(Image.fromarray(PHOTO), "JPEG", quality=90, **options)
    trailer = bytes(8) + np.random.default_rng(0).bytes(5000)
    for data in (whole[:-2], whole[:-1], whole[:-2] + trailer, whole + trailer):
        assert np.array_equal(pixels(data), pixels(whole))
    last_scan = whole.rindex(b"\xff\xda")
    for end in (last_scan, len(whole) - 40, *range(700, len(whole) - 40, 197)):
        assert refusal(whole[:end]) == refusal(whole[:end] + bytes(len(whole))) == "corrupt"


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_jpeg_that_ends_early_is_not_filled_with_gray(mode):
    whole = saved(Image.fromarray(PHOTO).convert(mode), "JPEG")
    assert refusal(whole[: len(whole) // 2] + b"\xff\xd9") == "corrupt"
    assert (pixels(saved(Image.new("RGB", (50, 50), (128,) * 3), "JPEG")) == 128).all()


def test_a_progressive_jpeg_may_have_few_scans_but_none_cut_short():
    whole = saved(Image.fromarray(PHOTO), "JPEG", quality=90, progressive=True)
    scans = [found.start() for found in re.finditer(b"\xff\xda", whole)]
    for scan in scans[1:-1]:
        assert refusal(whole[: scan + 14] + b"\xff\xd9") == "corrupt"
    assert is_seen(whole[: scans[-1]] + b"\xff\xd9")


def test_a_png_needs_its_pixels_and_no_other_chunk():
    note = PngImagePlugin.PngInfo()
    note.add_text("note", "unharmed")
    whole = saved(Image.fromarray(PHOTO), pnginfo=note)
    cut_text = whole[:-12] + b"\0\0\1\0tEXtcut off"
    for data in (whole[:-12], whole[:-5], whole.replace(b"unharmed", b"damaged!"), cut_text):
        assert np.array_equal(pixels(data), PHOTO)
    assert refusal(whole[:-200]) == "corrupt"
