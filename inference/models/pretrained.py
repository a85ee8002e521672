"""Loads a transformers model, and refuses one that would run on made-up weights."""

from pathlib import Path
from typing import Any

import torch

from shardwork.connectors.errors import SetupError

# Only training reads these, and many checkpoints leave them out.
_FOR_TRAINING = ("masked_spec_embed", "num_batches_tracked")


def pretrained(
    auto_class: Any, folder: Path, device: torch.device, dtype: torch.dtype, **options: Any
) -> Any:
    options.setdefault("trust_remote_code", False)
    model, report = auto_class.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith(_FOR_TRAINING)):
        raise SetupError(
            f"backend.model: the weights lack {len(missing)} tensor(s) of {type(model).__name__}, "
            f"such as {missing[0]}. Use a model that was fine-tuned for this task."
        )
    return model.to(device).eval()
