"""Checks that a model detects objects, and loads it and its image processor."""

from typing import TYPE_CHECKING, Any

from shardwork.connectors.errors import SetupError
from shardwork.inference.model_files import ModelFiles
from shardwork.inference.settings import TorchSettings

if TYPE_CHECKING:
    import torch

    from shardwork.inference.detection.detector import Detector

_CPU_BATCH = 4
_GPU_BATCH = 32


def check(settings: TorchSettings, files: ModelFiles, config: dict[str, Any]) -> None:
    names = [*(config.get("architectures") or []), *config.get("auto_map", ())]
    if names and not any(name.endswith("ForObjectDetection") for name in names):
        raise SetupError(
            f"backend.model: this is a {names[0]}, not a model for object detection such as "
            "facebook/detr-resnet-50. The python backend can run any model."
        )
    if not (files.file("preprocessor_config.json") or files.file("processor_config.json")):
        raise SetupError(
            "backend.model: the model has no preprocessor_config.json. Save its image processor "
            "beside it."
        )


def processor(settings: TorchSettings, files: ModelFiles) -> Any:
    from transformers import AutoImageProcessor

    folder, trusted = files.folder(weights=False), settings.trust_remote_code
    return AutoImageProcessor.from_pretrained(folder, trust_remote_code=trusted)


def model(
    settings: TorchSettings, files: ModelFiles, device: "torch.device", dtype: "torch.dtype"
) -> Any:
    from transformers import AutoConfig, AutoModelForObjectDetection

    from shardwork.inference.detection.backbones import without_timm
    from shardwork.inference.pretrained import pretrained

    folder, trusted = files.folder(), settings.trust_remote_code
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
    options = {"key_mapping": without_timm(config) or None, "trust_remote_code": trusted}
    return pretrained(AutoModelForObjectDetection, folder, device, dtype, config=config, **options)


def load(
    settings: TorchSettings,
    files: ModelFiles,
    config: dict[str, Any],
    device: "torch.device",
    dtype: "torch.dtype",
) -> "Detector":
    from shardwork.inference.detection.detector import Detector

    batch_size = settings.batch_size or (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH)
    network = model(settings, files, device, dtype)
    return Detector(network, processor(settings, files), settings.threshold, batch_size)
