"""Our Whisper's parts against transformers' own, on random weights."""

import pytest
import torch

from benchmarks.gpu.random_models import small_whisper, tones, whisper_features, windows
from shardwork.inference.models.arithmetic import Arithmetic
from shardwork.inference.models.speech.recognizer import DecodeOptions
from shardwork.inference.models.speech.whisper.alignment import dynamic_time_warp, token_starts
from shardwork.inference.models.speech.whisper.features import LogMel
from shardwork.inference.models.speech.whisper.network import WhisperDecoder, WhisperEncoder
from shardwork.inference.models.speech.whisper.padding_subsample import subsampled_layout
from shardwork.inference.models.speech.whisper.recognizer import WhisperRecognizer
from shardwork.inference.models.weights import Weights

CPU = torch.device("cpu")


@pytest.mark.parametrize("bands", [80, 128])
@pytest.mark.parametrize("seconds", [0.001, 3.337, 29.95, 30])
def test_features_equal_the_stock_extractor(bands, seconds):
    ours = LogMel(bands, 3000, CPU)(tones(seconds))
    padded = torch.cat([ours, ours[..., -1:].expand(-1, -1, 3000 - ours.shape[-1])], dim=-1)
    torch.testing.assert_close(padded, whisper_features(tones(seconds), bands), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "saved",
    [
        {"is_multilingual": False},
        {"max_length": 3, "task": "transcribe"},
        {"max_new_tokens": 2, "task": "transcribe"},
        {"forced_decoder_ids": [[1, 11], [2, 12]]},
        {"forced_decoder_ids": [[1, 11], [2, 13], [3, 4]]},
        {"language": "de", "task": "translate", "forced_decoder_ids": [[1, 10], [2, 13]]},
    ],
)
@torch.no_grad()
def test_the_loop_honours_what_a_checkpoint_has_saved(saved):
    (model, checkpoint), clips = small_whisper(), tones(2, 0.4, 6, 1)
    # generate gives one token more than the decoder has positions, where ours stops.
    saved = {"max_length": 12} | saved

    def generated():
        rows = model.generate(whisper_features(clips)).tolist()
        return [checkpoint.detokenizer()(row).strip() for row in rows]

    before = generated()
    checkpoint.generation.update(saved)
    for name, value in saved.items():
        setattr(model.generation_config, name, value)
    if not checkpoint.multilingual:
        del model.generation_config.lang_to_id
    assert not checkpoint.unusual_settings
    weights = Weights(model.half().float().state_dict(), Arithmetic(CPU))
    recognizer = WhisperRecognizer.build(checkpoint, weights, DecodeOptions())
    assert [one.text for one in recognizer(windows(clips))] == generated() != before


@pytest.mark.parametrize("samples", [1, 16_001, 200_000, 425_000, 426_000, 480_000])
def test_a_subsampled_layout_represents_the_whole_window(samples):
    positions, counts = subsampled_layout(samples, 1500)
    assert positions[: samples // 320].tolist() == list(range(samples // 320))
    assert (positions.diff() > 0).all()
    assert positions[-1] == 1499
    assert counts.sum() == pytest.approx(1500)
    assert len(positions) < samples / 320 + 180


@torch.inference_mode()
def test_alignment_reads_the_attention_that_transformers_has():
    (model, checkpoint), clips, tokens = small_whisper(), tones(3, 1), torch.randint(8, (2, 6))
    weights = Weights(model.state_dict(), Arithmetic(CPU))
    audio = WhisperEncoder(weights, checkpoint.config)(LogMel(80, 3000, CPU)(clips))
    model.set_attn_implementation("eager")
    stock = model(whisper_features(clips), decoder_input_ids=tokens, output_attentions=True)
    heads = [(0, 3), (1, 0), (1, 2)]
    scores = WhisperDecoder(weights, checkpoint.config).attention(audio, tokens, heads)
    expected = torch.stack([stock.cross_attentions[layer][:, head] for layer, head in heads], 1)
    torch.testing.assert_close(scores.softmax(-1), expected, atol=1e-4, rtol=2e-2)


def test_padded_scores_give_the_times_of_a_plain_median_filter():
    torch.manual_seed(0)
    scores, sizes = torch.randn(3, 2, 9, 40), [(9, 40), (4, 17), (2, 3)]
    for row, (tokens, positions), starts in zip(
        scores, sizes, token_starts(scores, sizes), strict=True
    ):
        attention = row[:, :tokens, :positions].softmax(-1)
        deviation, mean = torch.std_mean(attention, 1, correction=0, keepdim=True)
        padded = torch.nn.functional.pad((attention - mean) / deviation, (3, 3), mode="replicate")
        gain = padded.unfold(-1, 7, 1).median(-1).values.mean(0).double().numpy()
        assert starts == pytest.approx([start * 0.02 for start in dynamic_time_warp(gain)])
