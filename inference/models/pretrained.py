"""Loading of transformers models, with a check that no weight is left at a random value."""

from pathlib import Path
from typing import Any

import torch

from shardwork.connectors.errors import SetupError

# Only training reads these, and many checkpoints leave them out.
_TRAINING_ONLY = ("masked_spec_embed", "num_batches_tracked")


def load_pretrained(
    auto_class: Any, folder: Path, device: torch.device, dtype: torch.dtype, **options: Any
) -> Any:
    """Load a model for inference. Raise SetupError if its checkpoint lacks any weights.

    A pooler that the checkpoint lacks is left out, as a classifier's own base model does.
    """
    options.setdefault("trust_remote_code", False)
    model, report = auto_class.from_pretrained(
        folder, dtype=dtype, output_loading_info=True, **options
    )
    missing = sorted(key for key in report["missing_keys"] if not key.endswith(_TRAINING_ONLY))
    if model.base_model is model and any(key.startswith("pooler.") for key in missing):
        model.pooler = None
        missing = [key for key in missing if not key.startswith("pooler.")]
    if missing:
        raise SetupError(
            f"backend.model: the weights lack {len(missing)} tensor(s) of {type(model).__name__}, "
            f"such as {missing[0]}. Use a model that was fine-tuned for this task."
        )
    return model.to(device).eval()
