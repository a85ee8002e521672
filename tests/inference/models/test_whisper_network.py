"""Our Whisper against transformers' own, on random weights.

This file needs only torch and transformers, so it also runs on a bare GPU machine:
python -m pytest --noconftest tests/inference/models/test_whisper_network.py
"""

from functools import cache

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor, WhisperForConditionalGeneration

from shardwork.inference.models.speech.recognizer import DecodeOptions, LanguageTracker, Window
from shardwork.inference.models.speech.whisper.checkpoint import WhisperCheckpoint
from shardwork.inference.models.speech.whisper.features import LogMel
from shardwork.inference.models.speech.whisper.greedy import (
    SuppressedTokens,
    TokenSequence,
    greedy_decode,
)
from shardwork.inference.models.speech.whisper.network import (
    EncodedAudio,
    WhisperDecoder,
    WhisperEncoder,
)
from shardwork.inference.models.speech.whisper.padding_subsample import subsampled_layout
from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer
from shardwork.inference.models.speech.whisper.weights import WhisperWeights

CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SPECIAL = ["endoftext", "startoftranscript", "en", "de", "transcribe", "nospeech", "notimestamps"]
TOKENS = {token: id for id, token in enumerate([*"abcdefgh", *(f"<|{n}|>" for n in SPECIAL)])}
DEVICES = ["cpu", pytest.param("cuda", marks=CUDA)]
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


def random_model(*, rounded=False):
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
    model, audio, device = random_model(rounded=rounded), clips(1, 7.3, 2, 4), torch.device(device)
    tokens = torch.randint(len(TOKENS), (len(audio), 6))
    expected = model(stock_features(audio), decoder_input_ids=tokens).logits
    weights, config = WhisperWeights(model.state_dict(), device, dtype), model.config.to_dict()
    decoder = WhisperDecoder(weights, config)
    rows = decoder.start(WhisperEncoder(weights, config)(LogMel(80, 3000, device)(audio)))
    live = list(range(len(audio)))
    for step, finished in enumerate([[], [], [0], [], [0, 2], []]):
        logits = decoder.logits(decoder.feed(rows, tokens[live, step, None].to(device)))
        torch.testing.assert_close(logits.cpu(), expected[live, step], atol=tolerance, rtol=0)
        live = [live[row] for row in rows.drop(finished)]
    assert len(live) == 1


@cache
def stock_encoded(*seconds):
    """Return transformers' encoder output for each clip."""
    encoder = random_model().model.encoder
    return [encoder(stock_features([samples])) for samples in clips(*seconds)]


def stock_greedy(model, encoded, prefix, suppressed):
    """Decode one clip with transformers' forward pass, until the end token or the last position."""
    decoded = []
    while END not in decoded and len(prefix + decoded) < 24:
        inputs = torch.tensor([prefix + decoded])
        logits = model(encoder_outputs=encoded, decoder_input_ids=inputs).logits[0, -1]
        logits[suppressed if decoded else [*suppressed, END]] = -torch.inf
        decoded.append(int(logits.argmax()))
    return decoded


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("multilingual", [True, False])
@torch.inference_mode()
def test_the_loop_is_plain_greedy_decoding(device, multilingual):
    model, audio = random_model(), clips(1, 2, 3, 4, 5, 6)
    suppressed = list(range(START, len(TOKENS)))
    generation = {
        "is_multilingual": multilingual,
        "suppress_tokens": suppressed,
        "begin_suppress_tokens": [END],
    }
    _, encoder, decoder = parts(model, device)
    checkpoint = WhisperCheckpoint(model.config.to_dict(), generation, TOKENS)
    recognizer = WhisperRecognizer(checkpoint, encoder, decoder, DecodeOptions())
    hypotheses = recognizer(
        [Window(samples, LanguageTracker("de" if multilingual else None)) for samples in audio]
    )

    prompt = [TOKENS[f"<|{n}|>"] for n in ("startoftranscript", "de", "transcribe", "notimestamps")]
    prompt = prompt if multilingual else prompt[::3]
    references = stock_encoded(1, 2, 3, 4, 5, 6)
    for encoded, (text, language, _, looped, *_) in zip(references, hypotheses, strict=True):
        decoded = stock_greedy(model, encoded, prompt, suppressed)
        assert text == "".join("abcdefgh"[token] for token in decoded if token != END)
        assert (language, looped) == ("de" if multilingual else "en", END not in decoded)
    if multilingual:
        assert len({len(text) for text, *_ in hypotheses}) > 2, (
            "rows must finish at different steps"
        )


class HostReads(torch.overrides.TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in ("tolist", "item", "cpu", "__bool__", "__int__")
        return function(*args, **(kwargs or {}))


def parts(model, device):
    device = torch.device(device)
    weights, config = (
        WhisperWeights(model.state_dict(), device, torch.float32),
        model.config.to_dict(),
    )
    return (
        LogMel(80, 3000, device),
        WhisperEncoder(weights, config),
        WhisperDecoder(weights, config),
    )


@pytest.mark.parametrize("samples", [1, 16_001, 200_000, 425_000, 426_000, 480_000])
def test_a_subsampled_layout_represents_the_whole_window(samples):
    positions, counts = subsampled_layout(samples, 1500)
    assert positions[: samples // 320].tolist() == list(range(samples // 320))
    assert (positions.diff() > 0).all()
    assert positions[-1] == 1499
    assert counts.sum() == pytest.approx(1500)
    assert len(positions) < samples / 320 + 180


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_subsampled_rows_do_not_depend_on_their_neighbours(device):
    features, encoder, decoder = parts(random_model(), device)
    audio, tokens = clips(1, 7.3, 30), torch.randint(len(TOKENS), (3, 4)).to(device)
    layouts = [subsampled_layout(len(samples), 1500) for samples in audio]

    def logits(encoded, given):
        return decoder.logits(decoder.feed(decoder.start(encoded), given))

    alone = [encoder(features([one]), [layout]) for one, layout in zip(audio, layouts, strict=True)]
    expected = torch.cat([logits(*pair) for pair in zip(alone, tokens[:, None], strict=True)])
    for together in (encoder(features(audio), layouts), EncodedAudio.concatenate(alone)):
        torch.testing.assert_close(logits(together, tokens), expected, atol=2e-2, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_the_host_can_read_tokens_seldom_and_get_the_same(device):
    features, encoder, decoder = parts(random_model(), device)
    audio = clips(1, 2, 3, 4, 5, 6)
    suppressed = SuppressedTokens(
        torch.arange(START, len(TOKENS)).to(device), torch.tensor([END]).to(device)
    )
    prefix = torch.tensor([[START, START + 2, START + 3, START + 5]] * len(audio)).to(device)
    encoded, decoded = encoder(features(audio)), []
    for steps in (1, 3, 8):
        sequences = [TokenSequence(END, max_tokens=20) for _ in audio]
        rows = decoder.start(encoded.copy())
        with HostReads() as reads:
            greedy_decode(decoder, rows, prefix, suppressed, sequences, steps)
        assert reads.count == -(-(rows.position - 3) // steps)
        decoded.append([(sequence.tokens, sequence.reached_end) for sequence in sequences])
    assert decoded[0] == decoded[1] == decoded[2]
    assert len({len(tokens) for tokens, _ in decoded[0]}) > 2


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_alignment_reads_the_attention_that_transformers_has(device):
    model, audio, tokens = random_model(), clips(3), torch.randint(len(TOKENS), (1, 6))
    features, encoder, decoder = parts(model, device)
    model.set_attn_implementation("eager")
    stock = model(stock_features(audio), decoder_input_ids=tokens, output_attentions=True)
    heads = [(0, 3), (1, 0), (1, 2)]
    scores = decoder.attention(encoder(features(audio)), tokens.to(device), heads)
    expected = torch.stack([stock.cross_attentions[layer][0, head] for layer, head in heads])
    torch.testing.assert_close(scores.softmax(-1).cpu(), expected, atol=1e-4, rtol=2e-2)


@CUDA
@torch.inference_mode()
def test_a_decoding_step_does_not_wait_for_the_gpu():
    features, encoder, decoder = parts(random_model(), "cuda")
    rows, tokens = decoder.start(encoder(features(clips(1, 2)))), torch.ones(2, 1).long().cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(4):
            tokens = decoder.logits(decoder.feed(rows, tokens)).argmax(-1, keepdim=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows.position == 4
