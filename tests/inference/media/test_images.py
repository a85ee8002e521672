"""Decoding images, as a python backend sees them."""

import io
import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, PngImagePlugin

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import EmbeddedMedia
from shardwork.inference.media.images.decoding import decode
from shardwork.inference.media.images.preprocess import ImagePreprocessor
from shardwork.inference.rows import RowInput
from shardwork.inference.settings import MediaLimits
from tests.support.harness import errors, listener_job, put, rows, run


def looker_job(base, **settings):
    return listener_job(
        base, task="detect", backend__class="tests.support.models:Looker", **settings
    )


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def pixels(data, max_pixels=1 << 27):
    return decode(EmbeddedMedia(data), max_pixels).pixels.astype(int)


def refusal(data, **options):
    with pytest.raises(RowError) as raised:
        pixels(data, **options)
    return raised.value.cause


def shape_on(mode, background, ink):
    image = Image.new(mode, (40, 30), background)
    image.paste(ink, (5, 10, 15, 20))
    return image


def test_every_awkward_file_has_its_size_or_its_cause(data, tmp_path):
    lines = (data / "formats/expected.jsonl").read_text().splitlines()
    expected = {row["file"]: row for row in map(json.loads, lines) if row["kind"] == "image"}
    run(looker_job(tmp_path, input=str(data / "formats"), limits__max_failure_rate=1))
    written = rows(tmp_path / "out")
    assert written.keys() == expected.keys()
    assert errors(tmp_path / "out") == {n: "corrupt" for n in expected if not expected[n]["valid"]}
    for name, row in expected.items():
        if row["valid"]:
            size = [row["height"], row["width"]]
            assert [written[name]["height"], written[name]["width"]] == size, name
            assert written[name]["shape"] == [*size, 3], name
    scene = [row["mean"] for name, row in written.items() if name.startswith("images-scene")]
    assert max(scene) - min(scene) < 20


def test_every_orientation_comes_upright_also_at_a_smaller_scale(data):
    files = [(data / f"formats/images-scene/exif-{n}.jpg").read_bytes() for n in range(1, 9)]
    assert all(np.abs(pixels(file) - pixels(files[0])).mean() < 8 for file in files)
    small = decode(EmbeddedMedia(files[5]), 1 << 27, min_side=200)
    assert (small.width, small.height, small.pixels.shape) == (640, 427, (214, 320, 3))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_rotation_is_applied_once(format):
    upright, exif = shape_on("RGB", "white", (0, 0, 0)), Image.Exif()
    exif[0x0112] = 6
    file = saved(upright.transpose(Image.Transpose.ROTATE_90), format, exif=exif.tobytes())
    assert np.abs(pixels(file) - np.asarray(upright)).mean() < 5
    assert decode(EmbeddedMedia(file), 1 << 27, min_side=10)[:2] == (40, 30)


def test_damaged_or_bulky_metadata_costs_no_row():
    image = shape_on("RGB", "white", (0, 0, 0))
    assert np.array_equal(pixels(saved(image, exif=b"Exif\0\0not a TIFF header")), image)
    history = PngImagePlugin.PngInfo()
    history.add_text("history", "edited " * 500_000, zip=True)
    assert np.array_equal(pixels(saved(image, pnginfo=history)), image)


@pytest.mark.parametrize(
    "file",
    [
        saved(shape_on("RGBA", (0, 0, 0, 0), (0, 0, 0, 255))),
        saved(shape_on("LA", (0, 0), (0, 255))),
        saved(shape_on("L", 1, 0), transparency=1),
        saved(shape_on("L", 1, 0).convert("P"), "GIF", transparency=1, optimize=False),
        saved(shape_on("I;16", 7, 0), transparency=7),
        saved(shape_on("I;16", 65535, 0)),
        saved(shape_on("I;16", 4095, 0)),
        saved(shape_on("F", 1.0, 0.0), "TIFF"),
        saved(shape_on("CMYK", (0, 0, 0, 0), (0, 0, 0, 255)), "TIFF"),
    ],
    ids=["rgba", "la", "key", "palette", "key16", "16 bits", "12 bits", "float", "cmyk"],
)
def test_a_black_shape_is_seen_on_white(file):
    assert np.array_equal(pixels(file), shape_on("RGB", "white", (0, 0, 0)))


def test_an_image_past_the_limit_is_refused_by_its_header():
    file = saved(Image.new("L", (100, 100)))
    assert pixels(file, max_pixels=10_000).shape == (100, 100, 3)
    assert refusal(file, max_pixels=9_999) == "too_large"
    header = b"IHDR" + struct.pack(">II", 90_000, 90_000) + file[24:29]
    claim = file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]
    assert refusal(claim) == "too_large"


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF", "GIF", "BMP"])
def test_an_interrupted_copy_is_corrupt(tmp_path, format):
    noise = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    whole = saved(Image.fromarray(noise), format)
    put(tmp_path / "in/whole.JPG", whole)
    put(tmp_path / "in/half.jpg", whole[: len(whole) // 2])
    assert run(looker_job(tmp_path, limits__max_failure_rate=1)).succeeded == 1
    assert errors(tmp_path / "out") == {"half.jpg": "corrupt"}


def test_postscript_is_not_run():
    with pytest.raises(RowError, match="Not an image"):
        pixels(saved(Image.new("L", (9, 9)), "EPS"))


def test_a_class_gives_boxes_for_the_images_in_a_manifest(tmp_path):
    images = [saved(shape_on("RGB", "white", ink)) for ink in ((0, 0, 0), (255, 255, 255))]
    pq.write_table(pa.table({"id": ["dark", "blank"], "image": images}), tmp_path / "m.parquet")
    job = looker_job(tmp_path, input={"uri": f"{tmp_path}/m.parquet", "media": "image", "id": "id"})
    run(job)
    written = rows(tmp_path / "out")
    assert written["dark"]["detections"] == [
        {"label": "dark", "score": None, "box": [5, 10, 15, 20]}
    ]
    assert written["blank"]["detections"] == []

    job["limits"] = {"max_failure_rate": 1}
    for options in ({"corners": 3}, {"key": "bbox"}):
        run({**job, "backend": {**job["backend"], "options": options}}, overwrite=True)
        assert errors(tmp_path / "out") == {"dark": "model_error"}


def test_a_picture_that_does_not_fit_the_shard_travels_undecoded():
    image = shape_on("RGB", "white", (0, 0, 0))
    picture, _ = ImagePreprocessor(MediaLimits()).encode(
        RowInput({}), EmbeddedMedia(saved(image)), byte_budget=100
    )
    assert callable(picture.source)
    assert np.array_equal(next(iter(picture.views())).pixels, image)
