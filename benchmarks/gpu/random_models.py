"""Speech models with random weights: as transformers has them, and as Shardwork runs them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

from shardwork.inference.media.audio.recording import RATE, Samples
from shardwork.inference.models.speech.parakeet.checkpoint import ParakeetCheckpoint
from shardwork.inference.models.speech.recognizer import LanguageTracker, Window
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint

_SPECIAL = "endoftext startoftranscript en de translate transcribe nospeech notimestamps"
# A byte-level tokenizer writes a space so.
_SPACE = "\u0120"
# With most seeds, a small model says the same of every clip.
_WHISPER_SEED = 5


def tones(*seconds: float) -> list[Samples]:
    """Clips that change from moment to moment, and differ from each other."""
    random = np.random.default_rng(0)
    clips = []
    for length in (round(one * RATE) for one in seconds):
        pitch = np.repeat(random.uniform(0.05, 2, length // 2000 + 1), 2000)[:length]
        clips.append((0.3 * np.sin(pitch.cumsum()) + random.normal(0, 0.02, length)).astype("f4"))
    return clips


def windows(clips: Sequence[Samples], language: str | None = None) -> list[Window]:
    return [Window(clip, LanguageTracker(language)) for clip in clips]


def whisper(
    width: int, encoder_layers: int, decoder_layers: int, words: int, positions: int = 448
) -> tuple[Any, WhisperCheckpoint]:
    """Each token is a word: `w0`, `w1` and so on."""
    names = [f"{_SPACE}w{index}" for index in range(words)] + [f"<|{n}|>" for n in _SPECIAL.split()]
    tokens = {name: index for index, name in enumerate(names)}
    end, start = tokens["<|endoftext|>"], tokens["<|startoftranscript|>"]
    sizes = {"encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_attention_heads": max(width // 64, 4), f"{side}_ffn_dim": 4 * width}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end)
    ids["decoder_start_token_id"] = start
    config = transformers.WhisperConfig(
        vocab_size=len(tokens), d_model=width, max_target_positions=positions, **sizes, **ids
    )
    generation = {
        **ids,
        "max_length": positions,
        "is_multilingual": True,
        "suppress_tokens": list(range(start, len(tokens))),
        "begin_suppress_tokens": [end],
        "lang_to_id": {name: tokens[name] for name in ("<|en|>", "<|de|>")},
        "task_to_id": {name: tokens[f"<|{name}|>"] for name in ("translate", "transcribe")},
        "no_timestamps_token_id": tokens["<|notimestamps|>"],
    }
    torch.manual_seed(_WHISPER_SEED)
    model = transformers.WhisperForConditionalGeneration(config).eval()
    model.generation_config = transformers.GenerationConfig(**generation)
    return model, WhisperCheckpoint(config.to_dict(), generation, tokens)


def small_whisper() -> tuple[Any, WhisperCheckpoint]:
    """What it says varies by step and by clip, and ends after different numbers of tokens."""
    model, checkpoint = whisper(64, 2, 2, words=8, positions=24)
    for name, weight in model.named_parameters():
        if "norm" not in name:
            spread = 0.02 if "bias" in name else 3 if "decoder.embed_pos" in name else 0.2
            weight.data.normal_(0, spread)
    return model, checkpoint


def parakeet(head: str, words: int, width: int, **encoder: Any) -> tuple[Any, ParakeetCheckpoint]:
    """`head` is TDT, RNNT or CTC, and `width` the decoder's. Every other token begins a word."""
    names = [("" if index % 2 else "\u2581") + f"w{index}" for index in range(words)]
    tokenizer = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, []))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<blank>"])
    sizes = {"vocab_size": words + 1, "pad_token_id": words}
    if head != "CTC":
        sizes |= {"blank_token_id": words, "decoder_hidden_size": width}
    config = getattr(transformers, f"Parakeet{head}Config")(encoder_config=encoder, **sizes)
    torch.manual_seed(0)
    model = getattr(transformers, f"ParakeetFor{head}")(config).eval()
    generation: dict[str, Any] = {"decoder_start_token_id": words, "pad_token_id": words}
    if head == "TDT":
        generation["suppress_tokens"] = [words + 1 + skip for skip in config.durations]
    model.generation_config = transformers.GenerationConfig(**generation)
    extractor = {"feature_size": config.encoder_config.num_mel_bins, "sampling_rate": RATE}
    return model, ParakeetCheckpoint(config.to_dict(), generation, extractor, tokenizer)


def small_parakeet(head: str, **encoder: Any) -> tuple[Any, ParakeetCheckpoint]:
    """Every weight and statistic matters, and it emits both tokens and blanks."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "subsampling_conv_channels": 8}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2}
    model, checkpoint = parakeet(
        head, 12, 16, **sizes, **layers, **{"scale_input": False} | encoder
    )
    for name, tensor in model.state_dict().items():
        if "running_var" in name or ("norm" in name and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.1 if tensor.dim() == 1 else 1.5 / tensor[0].numel() ** 0.5)
    head_layer = model.ctc_head if head == "CTC" else model.joint.head
    head_layer.bias.data[checkpoint.blank] += 3 if head == "RNNT" else 2
    if head == "TDT":
        # Or it would stay on one frame for good.
        head_layer.bias.data[checkpoint.blank + 1] -= 3
    return model, checkpoint


def parakeet_inputs(model: Any, clips: Sequence[Samples]) -> dict[str, Any]:
    extractor = transformers.ParakeetFeatureExtractor(model.config.encoder_config.num_mel_bins)
    inputs = extractor(list(clips), sampling_rate=RATE, return_tensors="pt")
    return dict(inputs.to(model.device, model.dtype))


def whisper_features(clips: Sequence[Samples], bands: int = 80, device: str = "cpu") -> Any:
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands)
    given = extractor(list(clips), sampling_rate=RATE, return_tensors="pt", device=device)
    return given.input_features
