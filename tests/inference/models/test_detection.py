"""The detect task with the real DETR, and with other architectures on random weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from benchmarks.gpu.pretend import DEVICE, pretend_gpu
from benchmarks.scores import mean_ap
from shardwork import JobError
from shardwork.connectors.media import EmbeddedMedia
from shardwork.connectors.stores.client import Stores
from shardwork.inference.media.images.decoding import decode
from shardwork.inference.media.images.picture import DecodedImage, ImageItem
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.detection import loading
from shardwork.inference.models.detection.detector import Detector
from shardwork.inference.models.detection.tiles import ViewDetection, merge_detections, tiles
from shardwork.inference.models.files import HubFiles, StoredFiles
from shardwork.jobs.config.load import build_job
from tests.support.harness import TINY, cli, errors, put, rows, run
from tests.support.speech import backend_settings

DETR = "facebook/detr-resnet-50"
COWS = [[105.84, 250.01, 283.13, 384.79], [325.46, 309.99, 395.23, 352.86]]


@pytest.fixture(scope="module")
def quick_detr(tmp_path_factory):
    """The real weights, at half the usual side."""
    snapshot = Path(snapshot_download(DETR, allow_patterns=["*.json", "*.safetensors"]))
    folder = tmp_path_factory.mktemp("detr")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(snapshot / name, folder)
    # The backbone as late releases of transformers 4 saved it.
    config = json.loads((folder / "config.json").read_text())
    config["backbone_kwargs"] = {"in_chans": 3, "out_indices": [1, 2, 3, 4]}
    put(folder / "config.json", json.dumps(config))
    processor = json.loads((snapshot / "preprocessor_config.json").read_text())
    processor["size"] = {"shortest_edge": 400, "longest_edge": 666}
    put(folder / "preprocessor_config.json", json.dumps(processor))
    return str(folder)


def detected(base, corpus, **backend):
    corpus = list(map(str, corpus)) if isinstance(corpus, list) else str(corpus)
    job = {"task": "detect", "input": corpus, "output": f"{base}/out", "backend": backend}
    run({**job, "limits": {"max_failure_rate": 1}, "resources": {"unit_rows": 8}}, overwrite=True)
    return {Path(id).name: row for id, row in rows(base / "out").items()}


def boxes(row, label):
    return sorted(one["box"] for one in row["detections"] if one["label"] == label)


def test_the_command_finds_cows_with_the_default_model(data, tmp_path):
    for name in ("images-scene/exif-6.jpg", "broken/half.jpg"):
        put(tmp_path / "in" / Path(name).name, (data / "formats" / name).read_bytes())
    tolerant = ("--set", "limits.max_failure_rate=1")
    ended = cli("detect", tmp_path / "in", tmp_path / "out", "--threshold", 0.9, *tolerant)
    assert ended.returncode == 0, ended.stderr
    assert errors(tmp_path / "out") == {"half.jpg": "corrupt"}
    row = rows(tmp_path / "out")["exif-6.jpg"]
    assert list(row)[5:] == ["width", "height", "detections"]
    np.testing.assert_allclose(boxes(row, "cow"), COWS, atol=8)
    assert min(one["score"] for one in row["detections"]) > 0.9
    stored = json.loads((tmp_path / "out/_shardwork/job.json").read_text())
    assert (stored["settings"]["backend.model"], "backend.model" in stored["defaulted"]) == (
        DETR,
        True,
    )


@pytest.mark.slow
def test_every_encoding_of_a_scene_gives_its_cows(data, tmp_path, quick_detr):
    # test_images.py shows that the other EXIF orientations decode to the same pixels, and the
    # next test has the gray ones.
    scenes = (data / "formats/images-scene").iterdir()
    corpus = [path for path in scenes if not path.name.startswith(("exif", "gray"))]
    corpus.append(data / "formats/images-scene/exif-6.jpg")
    written = detected(tmp_path, corpus, model=quick_detr, threshold=0.9)
    assert len(written) == 5
    for name, row in written.items():
        assert (row["width"], row["height"]) == (640, 427)
        np.testing.assert_allclose(boxes(row, "cow")[:2], COWS, atol=10, err_msg=name)


@pytest.mark.slow
def test_deep_gray_gives_the_cows_of_plain_gray(data, tmp_path):
    written = detected(tmp_path, data / "formats/images-scene/gray*")
    gray, deep = (boxes(written[name], "cow") for name in ("gray.jpg", "gray16.png"))
    np.testing.assert_allclose(gray, COWS, atol=10)
    np.testing.assert_allclose(gray, deep, atol=3)


def test_boxes_do_not_depend_on_odd_neighbours(data, tmp_path):
    backend = {"model": save_small(tmp_path), "threshold": 0}
    photo = data / "formats/images-scene/exif-1.jpg"
    alone = detected(tmp_path, photo, **backend)[photo.name]
    assert alone["detections"]
    sizes = {"strip.png": (1000, 1), "thread.png": (2, 60_000), "tall.png": (300, 900)}
    for name, size in sizes.items():
        Image.new("RGB", size, "red").save(tmp_path / name)
    corpus = [photo, *(tmp_path / name for name in sizes), data / "formats/images/s0?n3p01.png"]
    written = detected(tmp_path, corpus, batch_size=8, **backend)
    assert written.pop(photo.name)["detections"] == alone["detections"]
    found = {name: (row["width"], row["height"]) for name, row in written.items()}
    assert found == {**sizes, "s01n3p01.png": (1, 1), "s03n3p01.png": (3, 3)}


def test_fast_mode_finds_the_same_cows_in_a_large_photo(data, tmp_path):
    photo = Image.open(data / "formats/images-scene/exif-1.jpg")
    photo.resize((2560, 1708)).save(tmp_path / "large.jpg")
    row = detected(tmp_path, tmp_path / "large.jpg", mode="fast", threshold=0.9)["large.jpg"]
    np.testing.assert_allclose(np.array(boxes(row, "cow")) / 4, COWS, atol=10)
    settings = backend_settings("detect", model=DETR, mode="fast")
    framer = loading.framer(settings, HubFiles(DETR, None))
    small = decode(EmbeddedMedia((tmp_path / "large.jpg").read_bytes()), 1 << 27, framer.min_side)
    assert small.pixels.shape == (854, 1280, 3)
    assert [view.pixels.shape for view in framer(small)] == [(600, 899, 3)]


@pytest.mark.slow
def test_tiles_find_more_objects_than_one_pass_can(data, tmp_path):
    photo = Image.open(data / "formats/images-scene/exif-1.jpg")
    cow = np.asarray(photo.crop((90, 240, 300, 400)).resize((126, 96)))
    Image.fromarray(np.tile(cow, (12, 10, 1))).save(tmp_path / "herd.png")
    row = detected(tmp_path, tmp_path / "herd.png", tile=480, threshold=0.9)["herd.png"]
    found = np.array(boxes(row, "cow"))
    cells = {tuple(cell) for cell in (found[:, :2] + found[:, 2:]) // 2 // [126, 96]}
    assert len(cells) >= 110
    assert len(found) <= 130


@pytest.mark.slow
def test_detr_keeps_its_accuracy_on_coco(data, tmp_path):
    written = detected(tmp_path, data / "detection/images", mode="fast", threshold=0.05)
    found = {name: row["detections"] for name, row in written.items()}
    assert mean_ap(data / "detection/annotations.json", found) > 40


def small(kind):
    if kind == "yolos":
        sizes = {"hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}
        return transformers.YolosConfig(**sizes, initializer_range=0.2)
    backbone = transformers.ResNetConfig(
        depths=[1] * 4, hidden_sizes=[32] * 4, out_indices=[2, 3, 4]
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "num_queries": 20, "init_std": 0.1}
    return transformers.AutoConfig.for_model(kind, backbone_config=backbone, **sizes)


def save_small(base, kind="detr", processor="Detr", **options):
    torch.manual_seed(0)
    folder, size = str(base / "model"), {"shortest_edge": 100, "longest_edge": 160}
    transformers.AutoModelForObjectDetection.from_config(small(kind)).save_pretrained(folder)
    make = getattr(transformers, f"{processor}ImageProcessorPil")
    make(**{"size": size, **options}).save_pretrained(folder)
    return folder


def blotches(width, height):
    colours = np.random.default_rng(width).integers(256, size=(7, 9, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((width, height))


def test_batches_as_on_a_gpu_change_no_box(tmp_path):
    settings = backend_settings("detect", model=save_small(tmp_path), tile=250)
    files = StoredFiles(Stores(), f"file://{tmp_path}/model")
    framer, processor = loading.framer(settings, files), loading.processor(settings, files)
    pictures = [
        ImageItem(*size, list(framer(DecodedImage(*size, np.array(blotches(*size))))))
        for size in [(200, 100), (400, 200), (100, 300), (150, 150)]
    ]

    def detect(**options):
        model, sizes = loading.model(settings, files, torch.device("cpu"), torch.float32), []
        model.register_forward_hook(lambda _, inputs, output: sizes.append(len(output.logits)))
        results = Detector(model, processor, threshold=0, batch_size=8, **options)(pictures)
        return [sorted(one["box"] for one in row["detections"]) for row in results], max(sizes)

    alone, largest_batch = detect()
    assert largest_batch == 1
    together, largest_batch = detect(batched=True)
    assert largest_batch > 1
    for ours, theirs in zip(together, alone, strict=True):
        assert ours
        np.testing.assert_allclose(ours, theirs, atol=0.05)


def test_a_model_that_fails_in_half_precision_is_loaded_in_full(tmp_path):
    folder = save_small(tmp_path, "dab-detr", "ConditionalDetr")
    settings = backend_settings("detect", model=folder, threshold=0)
    files = StoredFiles(Stores(), f"file://{folder}")
    photo = ImageItem(64, 48, [loading.framer(settings, files).sample])
    with pretend_gpu():
        loaded = loading.load(settings, files, {}, Arithmetic(DEVICE, "float16"))
        assert loaded([photo])[0]["detections"]


def test_a_processor_that_cannot_work_is_refused_before_work(tmp_path):
    blotches(9, 9).save(tmp_path / "a.png")
    with pytest.raises(JobError, match="image processor does not work"):
        detected(
            tmp_path, tmp_path / "a.png", model=save_small(tmp_path, size={"longest_edge": 99})
        )


@pytest.mark.parametrize(
    ("kind", "processor", "options"),
    [
        ("detr", "Detr", {}),
        ("detr", "Detr", {"pad_size": {"height": 200, "width": 200}}),
        ("yolos", "Yolos", {}),
        ("conditional_detr", "ConditionalDetr", {}),
        ("deformable_detr", "DeformableDetr", {}),
    ],
)
def test_any_architecture_gives_the_pipelines_boxes(tmp_path, kind, processor, options):
    folder, image = save_small(tmp_path, kind, processor, **options), blotches(451, 333)
    image.save(tmp_path / "a.png")
    ours = detected(tmp_path, tmp_path / "a.png", model=folder, threshold=0)["a.png"]["detections"]
    theirs = transformers.pipeline("object-detection", folder)(image, threshold=0)
    assert len(ours) == len(theirs) > 0
    for other in theirs:
        box = np.clip(list(other["box"].values()), 0, image.size * 2)
        assert any(
            (one["label"], one["score"])
            == (other["label"], pytest.approx(other["score"], abs=1e-4))
            and np.abs(one["box"] - box).max() < 1.02
            for one in ours
        )


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(200, 1500))
def test_tiles_cover_the_picture_and_overlap(width, height, side):
    found = tiles(width, height, side) or [(0, 0, width, height)]
    for axis, length in enumerate((width, height)):
        spans = np.array(sorted({(tile[axis], tile[axis + 2]) for tile in found}))
        assert (spans[0, 0], spans[-1, 1]) == (0, length)
        assert set(np.diff(spans).ravel()) == {side if length > side * 1.1 else length}
        assert (spans[:-1, 1] - spans[1:, 0] >= side // 4 - 1).all()


@pytest.mark.slow
@given(st.integers(30, 700), st.integers(30, 300), st.integers(0, 29))
def test_objects_seen_in_pieces_are_each_one_box(across, down, shift):
    truth = [
        (x, y, x + across - 2, y + down - 2)
        for x in range(shift, 1000 - across, across)
        for y in range(shift, 600 - down, down)
    ]
    found = []
    for region in tiles(1000, 600, 400):
        for box in np.clip(truth, region[:2] * 2, region[2:] * 2).tolist():
            if box[0] < box[2] and box[1] < box[3]:
                found.append(ViewDetection("tin", 0.9, tuple(box), region))
    assert sorted(one.box for one in merge_detections(found, 1000, 600)) == sorted(truth)


@pytest.mark.parametrize(
    ("backend", "words"),
    [({"model": TINY}, "not a model for object detection"), ({"model": "./none"}, "no config")],
)
def test_a_model_that_cannot_detect_is_refused_before_work(tmp_path, backend, words):
    Image.new("RGB", (9, 9)).save(tmp_path / "a.png")
    with pytest.raises(JobError, match=words):
        detected(tmp_path, tmp_path / "a.png", **backend)


@pytest.mark.parametrize(("task", "name"), [("detect", "translate"), ("transcribe", "threshold")])
def test_a_setting_of_the_other_task_is_refused(task, name):
    with pytest.raises(Exception, match=f"{name} is only for task"):
        build_job({"task": task, "input": "a", "output": "b", "backend": {name: 1}})
