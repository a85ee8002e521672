"""Our Whisper against transformers' own, on random weights.

This file needs only torch and transformers, so it also runs on a bare GPU machine:
python -m pytest --noconftest tests/test_whisper_network.py
"""

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from shardwork.inference.speech import Voice, Window
from shardwork.inference.whisper.checkpoint import Checkpoint
from shardwork.inference.whisper.features import LogMel
from shardwork.inference.whisper.network import Decoder, Encoder
from shardwork.inference.whisper.recognizer import WhisperRecognizer
from shardwork.inference.whisper.weights import Weights

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "transcribe", "nospeech", "notimestamps"]
TOKENS = {token: id for id, token in enumerate([*"abcdefgh", *(f"<|{n}|>" for n in SPECIAL)])}
END, START = TOKENS["<|endoftext|>"], TOKENS["<|startoftranscript|>"]


def clips(*seconds):
    random = np.random.default_rng(0)
    time = [np.arange(round(length * 16000)) for length in seconds]
    return [
        (0.3 * np.sin(t * random.uniform(0.05, 2)) + random.normal(0, 0.02, len(t))).astype("f4")
        for t in time
    ]


def stock_features(audio, bands=80):
    extractor = WhisperFeatureExtractor(feature_size=bands)
    return extractor(audio, sampling_rate=16000, return_tensors="pt").input_features


def random_model(rounded):
    torch.manual_seed(1)
    config = WhisperConfig(
        vocab_size=len(TOKENS),
        d_model=64,
        encoder_layers=2,
        decoder_layers=2,
        encoder_attention_heads=4,
        decoder_attention_heads=4,
        encoder_ffn_dim=128,
        decoder_ffn_dim=128,
        max_target_positions=24,
        pad_token_id=END,
        bos_token_id=END,
        eos_token_id=END,
        decoder_start_token_id=START,
    )
    model = WhisperForConditionalGeneration(config).eval()
    for name, weight in model.named_parameters():
        if "norm" not in name:
            # With loud positions and quiet biases, what is said varies by step and by clip.
            spread = 0.02 if "bias" in name else 3 if "decoder.embed_pos" in name else 0.2
            weight.data.normal_(0, spread)
    return model.half().float() if rounded else model


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("seconds", [0.001, 3.337, 29.95, 30])
def test_features_equal_the_stock_extractor(bands, seconds):
    ours = LogMel(bands, 3000, torch.device("cpu"))(clips(seconds))
    padded = torch.cat([ours, ours[..., -1:].expand(-1, -1, 3000 - ours.shape[-1])], dim=-1)
    torch.testing.assert_close(padded, stock_features(clips(seconds), bands), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("device", "dtype", "rounded", "tolerance"),
    [
        ("cpu", torch.float32, False, 1e-3),
        ("cpu", torch.float32, True, 1e-3),
        ("cpu", torch.float16, True, 0.15),
        pytest.param("cuda", torch.float32, False, 2e-2, marks=CUDA),
        pytest.param("cuda", torch.float16, True, 0.15, marks=CUDA),
    ],
)
@torch.inference_mode()
def test_logits_equal_transformers_while_rows_drop_out(device, dtype, rounded, tolerance):
    model, audio, device = random_model(rounded), clips(1, 7.3, 2, 4), torch.device(device)
    tokens = torch.randint(len(TOKENS), (len(audio), 6))
    expected = model(stock_features(audio), decoder_input_ids=tokens).logits
    weights, config = Weights(model.state_dict(), device, dtype), model.config.to_dict()
    decoder = Decoder(weights, config)
    rows = decoder.start(Encoder(weights, config)(LogMel(80, 3000, device)(audio)))
    live = list(range(len(audio)))
    for step, finished in enumerate([[], [], [0], [], [0, 2], []]):
        logits = decoder.logits(decoder.step(rows, tokens[live, step].to(device)))
        torch.testing.assert_close(logits.cpu(), expected[live, step], atol=tolerance, rtol=0)
        live = [live[row] for row in rows.drop(finished)]
    assert len(live) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=CUDA)])
@pytest.mark.parametrize("multilingual", [True, False])
@torch.inference_mode()
def test_the_loop_is_plain_greedy_decoding(device, multilingual):
    model, audio = random_model(False), clips(1, 2, 3, 4, 5, 6)
    banned = list(range(START, len(TOKENS)))
    generation = {
        "is_multilingual": multilingual,
        "suppress_tokens": banned,
        "begin_suppress_tokens": [END],
    }
    recognizer = WhisperRecognizer(
        Checkpoint(model.config.to_dict(), generation, TOKENS),
        Weights(model.state_dict(), torch.device(device), torch.float32),
    )
    heard = recognizer(
        [Window(samples, Voice("de" if multilingual else None)) for samples in audio]
    )

    prompt = [TOKENS[f"<|{n}|>"] for n in ("startoftranscript", "de", "transcribe", "notimestamps")]
    prompt = prompt if multilingual else prompt[::3]
    for samples, (text, language, _, cut_short) in zip(audio, heard, strict=True):
        encoded, said = model.model.encoder(stock_features([samples])), []
        while END not in said and len(prompt + said) < 24:
            given = torch.tensor([prompt + said])
            logits = model(encoder_outputs=encoded, decoder_input_ids=given).logits[0, -1]
            logits[banned + [END] * (not said)] = -torch.inf
            said.append(int(logits.argmax()))
        assert text == "".join("abcdefgh"[token] for token in said if token != END)
        assert (language, cut_short) == ("de" if multilingual else "en", END not in said)
    if multilingual:
        assert len({len(text) for text, *_ in heard}) > 2, "rows must finish at different steps"
