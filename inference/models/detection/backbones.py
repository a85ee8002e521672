"""Conversion of a checkpoint's timm ResNet to transformers' own, since timm needs torchvision."""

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


def read_config(folder: Path, *, trust_remote_code: bool) -> Any:
    """Read a model's config without looking up its backbone on the hub."""
    saved = json.loads((folder / "config.json").read_bytes())
    options = saved.get("backbone_kwargs")
    if "auto_map" in saved or saved.get("backbone") not in _DEPTHS or not options:
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # Late releases of transformers 4 saved this form, and 5 asks the hub what the name means.
    timm = {"model_type": "timm_backbone", "backbone": saved.pop("backbone"), **options}
    saved |= {"backbone_kwargs": None, "backbone_config": timm}
    return AutoConfig.for_model(**saved)


def replace_timm_backbone(config: Any) -> dict[str, str]:
    """Replace a timm ResNet in `config`, in place, and return the `key_mapping` for its weights.

    The mapping is empty if the backbone is of any other kind.
    """
    timm = getattr(config, "backbone_config", None)
    if getattr(timm, "model_type", None) != "timm_backbone":
        return {}
    assert timm
    name = timm.backbone.partition(".")[0]
    if name not in _DEPTHS or getattr(timm, "output_stride", None) not in (None, 32):
        return {}
    is_basic = name in ("resnet18", "resnet34")
    config.backbone_config = AutoConfig.for_model(
        "resnet",
        depths=_DEPTHS[name],
        layer_type="basic" if is_basic else "bottleneck",
        hidden_sizes=[(64 if is_basic else 256) << stage for stage in range(4)],
        out_indices=list(timm.out_indices),
    )
    return _resnet_key_mapping()


def _resnet_key_mapping() -> dict[str, str]:
    """Map timm's ResNet parameter names, as regular expressions, to those of transformers."""
    key_mapping = {r"\.model\.conv1\.": ".model.embedder.embedder.convolution."}
    key_mapping[r"\.model\.bn1\."] = ".model.embedder.embedder.normalization."
    sublayers = {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    for index in range(3):
        sublayers[f"conv{index + 1}"] = f"layer.{index}.convolution"
        sublayers[f"bn{index + 1}"] = f"layer.{index}.normalization"
    for stage in range(4):
        for old, new in sublayers.items():
            pattern = rf"\.model\.layer{stage + 1}\.(\d+)\.{old}\."
            key_mapping[pattern] = rf".model.encoder.stages.{stage}.layers.\1.{new}."
    return key_mapping
