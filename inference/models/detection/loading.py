"""Validation and loading of object detection models and their image processors."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardwork.connectors.errors import RowError, SetupError
from shardwork.inference.media.images.picture import ImageItem
from shardwork.inference.models.cpu import Cpu, Precision
from shardwork.inference.models.devices import is_out_of_memory
from shardwork.inference.models.files import ModelFiles
from shardwork.inference.models.settings import ModelSettings

if TYPE_CHECKING:
    import torch

    from shardwork.inference.models.arithmetic import Arithmetic
    from shardwork.inference.models.detection.detector import Detector
    from shardwork.inference.models.detection.framing import Framer

_CPU_BATCH = 4
_GPU_BATCH = 32


def check(
    settings: ModelSettings, files: ModelFiles, config: dict[str, Any], precision: Precision
) -> None:
    """Raise SetupError unless the model detects objects and its image processor works."""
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
    framer(settings, files)


def fast_precision(
    settings: ModelSettings, files: ModelFiles, config: dict[str, Any], cpu: Cpu
) -> Precision:
    """Lower precision moves the boxes too far."""
    return "float32"


def framer(settings: ModelSettings, files: ModelFiles) -> "Framer":
    """Build the preprocessor that turns photos into views for this model."""
    from shardwork.inference.models.detection.framing import Framer

    try:
        return Framer(processor(settings, files), fast=settings.mode == "fast", tile=settings.tile)
    except (ImportError, OSError, ValueError, RowError) as error:
        reason = " ".join(str(error).split())
        raise SetupError(f"backend.model: its image processor does not work. {reason}") from error


def processor(settings: ModelSettings, files: ModelFiles) -> Any:
    """Load the model's image processor, without downloading its weights."""
    from transformers import AutoImageProcessor

    folder = files.folder(weights=False)
    return AutoImageProcessor.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)


def model(
    settings: ModelSettings, files: ModelFiles, device: "torch.device", dtype: "torch.dtype"
) -> Any:
    """Load the transformers model."""
    from transformers import AutoModelForObjectDetection

    from shardwork.inference.models.detection.backbones import read_config, replace_timm_backbone
    from shardwork.inference.models.pretrained import load_pretrained

    folder = files.folder()
    config = read_config(folder, trust_remote_code=settings.trust_remote_code)
    key_mapping = replace_timm_backbone(config)
    return load_pretrained(
        AutoModelForObjectDetection,
        folder,
        device,
        dtype,
        config=config,
        key_mapping=key_mapping or None,
        trust_remote_code=settings.trust_remote_code,
    )


def load(
    settings: ModelSettings,
    files: ModelFiles,
    config: dict[str, Any],
    arithmetic: "Arithmetic",
) -> "Detector":
    """Load a detector. With `dtype: auto`, fall back to float32 if half precision fails."""
    import torch

    from shardwork.inference.models.detection.detector import Detector

    device, dtype = arithmetic.device, arithmetic.dtype_for_transformers(settings.dtype)
    batch_size = settings.batch_size or (_CPU_BATCH if device.type == "cpu" else _GPU_BATCH)
    network = model(settings, files, device, dtype)
    detector = Detector(network, processor(settings, files), settings.threshold, batch_size)
    if settings.dtype == "auto" and dtype != torch.float32:
        # Some architectures overflow in half precision, or mix it with float32.
        try:
            detector([ImageItem(1, 1, [framer(settings, files).sample])])
        except (RuntimeError, FloatingPointError) as error:
            if not is_out_of_memory(error):
                return load(settings, files, config, replace(arithmetic, precision="float32"))
    return detector
