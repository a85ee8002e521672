"""Names the formats in which people keep models, and which the `torch` backend cannot load."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

_FORMATS = {
    "*.nemo": "a NeMo archive. Use its transformers version, such as nvidia/parakeet-tdt-0.6b-v3, "
    "or convert it with transformers' convert_nemo_to_hf.py",
    "model.bin": "a CTranslate2 model, as faster-whisper uses. Use the transformers model that it "
    "was converted from, such as openai/whisper-small",
    "ggml*.bin": "a whisper.cpp model. Use the transformers model that it was converted from",
    "*.gguf": "a GGUF model. Use the transformers model that it was converted from",
    "*.onnx": "an ONNX model. Use the transformers model that it was exported from",
    "*.pt": "a PyTorch file, as OpenAI's whisper package uses. Use its transformers version, such "
    "as openai/whisper-small",
}


def other_format(names: Iterable[str]) -> str | None:
    """Given the names of a model's files: what it is and what to use, if that is known."""
    names = [name.lower() for name in names]
    for pattern, advice in _FORMATS.items():
        if any(fnmatchcase(name, pattern) for name in names):
            return f"{advice}. The python backend can run any model."
    return None
