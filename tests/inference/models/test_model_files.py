"""The files of a `torch` model: pinned in a folder or a bucket, and found in an offline cache."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants, snapshot_download
from PIL import Image

from shardwork import JobError
from shardwork.connectors.errors import FatalError
from shardwork.inference.models.files import HubFiles
from tests.inference.models.test_detection import DETR, save_small
from tests.support.harness import changed, put, run


@pytest.fixture
def offline_cache(tmp_path, monkeypatch):
    """The hub's cache as transformers fills it: with DETR's listing, and what is loaded."""
    snapshot = Path(snapshot_download(DETR, allow_patterns=["*.json", "*.safetensors"]))
    repository = tmp_path / "hub" / snapshot.parents[1].name
    shutil.copytree(
        snapshot.parents[1], repository, ignore=shutil.ignore_patterns("blobs", "snap*")
    )
    cached = repository / "snapshots" / snapshot.name
    cached.mkdir(parents=True)
    for name in ("config.json", "preprocessor_config.json", "model.safetensors"):
        (cached / name).symlink_to(snapshot / name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return cached


def test_an_offline_cache_needs_only_what_is_loaded(offline_cache):
    files = HubFiles(DETR, None)
    assert files.pin() == offline_cache.name
    assert files.folder() == offline_cache
    (offline_cache / "model.safetensors").unlink()
    assert files.folder(weights=False) == offline_cache
    with pytest.raises(FatalError, match="not in the hub's cache"):
        files.folder()


@pytest.mark.slow
def test_replaced_weights_are_refused_and_uploaded_ones_are_not(tmp_path, s3):
    (tmp_path / "in").mkdir()
    for number in range(4):
        Image.new("RGB", (32, 32)).save(tmp_path / f"in/{number}.png")
    model = Path(save_small(tmp_path))
    job = {"task": "detect", "input": f"{tmp_path}/in", "output": f"{tmp_path}/out"}
    job["backend"] = {"model": str(model)}
    run(job, limit=1)
    put(model / "README.md", "A note.")
    run(job, limit=2)
    for file in model.iterdir():
        s3.put(f"model/{file.name}", file.read_bytes())
    run(changed(job, backend__model=f"{s3.uri}/model"), limit=3)

    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\x00\x00\x80\x3e")
    with pytest.raises(JobError, match=r"backend\.model: its files have changed"):
        run(job)
    assert list(run(job, allow_change=True).versions.values()) == [3, 1]
