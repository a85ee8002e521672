"""Swaps a checkpoint's timm ResNet for transformers' own, since timm needs torchvision."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoConfig

_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}


def read_config(folder: Path, trusted: bool) -> Any:
    saved = json.loads((folder / "config.json").read_bytes())
    options = saved.get("backbone_kwargs")
    if "auto_map" in saved or saved.get("backbone") not in _DEPTHS or not options:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    # Late releases of transformers 4 saved this form, and 5 asks the hub what the name means.
    timm = {"model_type": "timm_backbone", "backbone": saved.pop("backbone"), **options}
    saved |= {"backbone_kwargs": None, "backbone_config": timm}
    return AutoConfig.for_model(**saved)


def without_timm(config: Any) -> dict[str, str]:
    """Changes the config, and gives the renamings that its weights then need, as patterns."""
    timm = getattr(config, "backbone_config", None)
    if getattr(timm, "model_type", None) != "timm_backbone":
        return {}
    assert timm
    name = timm.backbone.partition(".")[0]
    if name not in _DEPTHS or getattr(timm, "output_stride", None) not in (None, 32):
        return {}
    basic = name in ("resnet18", "resnet34")
    config.backbone_config = AutoConfig.for_model(
        "resnet",
        depths=_DEPTHS[name],
        layer_type="basic" if basic else "bottleneck",
        hidden_sizes=[(64 if basic else 256) << stage for stage in range(4)],
        out_indices=list(timm.out_indices),
    )
    renamed = {r"\.model\.conv1\.": ".model.embedder.embedder.convolution."}
    renamed[r"\.model\.bn1\."] = ".model.embedder.embedder.normalization."
    parts = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for index in range(3):
        parts[f"conv{index + 1}"] = f"layer.{index}.convolution"
        parts[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for old, new in parts.items():
            pattern = rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\."
            renamed[pattern] = rf".model.encoder.stages.{stage}.layers.\1.{new}."
    return renamed
