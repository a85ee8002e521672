"""Fine-tuned checkpoints give what transformers gives with them, or are refused by their format."""

import json
import shutil

import peft
import pytest
import torch
import transformers

from shardwork import JobError
from tests.support.harness import TINY, changed, put, rows, run
from tests.support.speech import (
    CLIP,
    SAID,
    edit_json,
    job_row,
    linked_copy,
    parakeet_text,
    samples_of,
    save_small_parakeet,
    tiny_snapshot,
    whisper_job,
)

pytestmark = pytest.mark.filterwarnings("ignore:Using the model-agnostic default")


def load(folder):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    return model, transformers.WhisperProcessor.from_pretrained(folder)


def generated(model, processor):
    features = processor(samples_of(CLIP), sampling_rate=16000, return_tensors="pt").input_features
    tokens = model.generate(input_features=features)
    return processor.batch_decode(tokens, skip_special_tokens=True)[0].strip()


def add_word(model, processor):
    """As training would, make a new word take an old one's place."""
    (old,) = processor.tokenizer.encode(" launch", add_special_tokens=False)
    processor.tokenizer.add_tokens([" liftoff"])
    model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
    table = model.get_input_embeddings().weight.data
    table[-1], table[old] = table[old].clone(), 0


def test_an_added_word_is_written_and_timed(tmp_path):
    model, processor = load(TINY)
    add_word(model, processor)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "model")
    row = job_row(tmp_path, CLIP, model=str(tmp_path / "model"), timestamps="words")
    assert row["text"] == generated(model, processor) == SAID.replace("launch", "liftoff")
    assert row["segments"][0]["words"][1]["text"] == "liftoff"


@pytest.mark.slow
def test_a_checkpoint_with_no_saved_task_transcribes(tmp_path):
    folder = linked_copy(tiny_snapshot(), tmp_path / "model")
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, forced_decoder_ids=None)
    put(folder / "adapter_config.json", "{}")
    assert job_row(tmp_path, CLIP, model=str(folder))["text"] == SAID


GERMAN = [[1, 50261], [2, 50359], [3, 50363]]


@pytest.mark.parametrize(
    ("saved", "language"),
    [
        pytest.param(
            {"generation_config.json": {"language": "german"}}, "de", marks=pytest.mark.slow
        ),
        ({"generation_config.json": {"forced_decoder_ids": GERMAN}}, "de"),
        ({"generation_config.json": {"bad_words_ids": [[4025]], "num_beams": 2}}, "en"),
        *(
            pytest.param(saved, "en", marks=pytest.mark.slow)
            for saved in [
                {"generation_config.json": {"sequence_bias": [[[4025], -50.0]]}},
                {"generation_config.json": {"min_new_tokens": 14, "max_new_tokens": 14}},
                {
                    "config.json": {"activation_function": "relu"},
                    "generation_config.json": {"max_length": 9},
                },
            ]
        ),
    ],
)
def test_saved_settings_are_honoured(tmp_path, saved, language):
    folder = linked_copy(tiny_snapshot(), tmp_path / "model")
    for name, changes in saved.items():
        edit_json(folder / name, **changes)
    row = job_row(tmp_path, CLIP, model=str(folder))
    assert row["text"] == generated(*load(folder)) != SAID
    assert row["language"] == language or "config.json" in saved


def with_adapter(model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config).eval()


@pytest.mark.parametrize(
    "base", ["hub", *(pytest.param(one, marks=pytest.mark.slow) for one in ("beside", "new word"))]
)
def test_a_whisper_adapter_is_applied(tmp_path, base):
    (model, processor), folder = load(TINY), tmp_path / "model"
    if base == "beside":
        linked_copy(tiny_snapshot(), folder)
    if base == "new word":
        add_word(model, processor)
        # As transformers 4 saved a tokenizer, which the base's tokenizer.json must not override.
        for name in ("vocab.json", "merges.txt"):
            put(folder / name, (tiny_snapshot() / name).read_bytes())
        added = processor.tokenizer.get_added_vocab()
        put(folder / "added_tokens.json", json.dumps(added))
    model.generation_config.max_length = 12
    adapted = with_adapter(model, target_modules=["q_proj", "v_proj"], use_dora=base == "beside")
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.data *= 0.2 if base == "new word" else 1.2
    adapted.save_pretrained(folder, save_embedding_layers=base == "new word")
    model.generation_config.save_pretrained(folder)
    assert (
        job_row(tmp_path, CLIP, model=str(folder))["text"] == generated(adapted, processor) != SAID
    )
    stored = json.loads((tmp_path / "out/_shardwork/job.json").read_text())
    assert stored["commit"] == "+" + tiny_snapshot().name * (base != "beside")


@pytest.mark.slow
def test_an_output_that_was_begun_without_the_adapter_beside_its_weights_stays_so(tmp_path):
    save_small_parakeet(folder := tmp_path / "model")
    (tmp_path / "in").mkdir()
    shutil.copy(CLIP, tmp_path / "in/a.flac")
    run(job := whisper_job(tmp_path, tmp_path / "in", backend__model=str(folder)))
    model = transformers.ParakeetForTDT.from_pretrained(folder)
    with_adapter(model, target_modules=["linear1"]).save_pretrained(folder)
    edit_json(tmp_path / "out/_shardwork/job.json", precision=None, files={})
    shutil.copy(CLIP, tmp_path / "in/b.flac")
    run(job)
    (plain,) = {row["text"] for row in rows(tmp_path / "out").values()}
    run(job, overwrite=True)
    assert rows(tmp_path / "out")["a.flac"]["text"] != plain


def test_an_adapters_base_in_a_folder_is_pinned_too(tmp_path):
    plain = save_small_parakeet(tmp_path / "base")(samples_of(CLIP))
    model = transformers.ParakeetForTDT.from_pretrained(tmp_path / "base")
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "base")
    with_adapter(model, target_modules=["linear1"]).save_pretrained(tmp_path / "model")
    (tmp_path / "in").mkdir()
    shutil.copy(CLIP, tmp_path / "in/a.flac")
    run(job := whisper_job(tmp_path, tmp_path / "in", backend__model=str(tmp_path / "model")))
    expected = parakeet_text(model, processor, samples_of(CLIP))
    assert rows(tmp_path / "out")["a.flac"]["text"] == expected != plain

    shutil.copy(CLIP, tmp_path / "in/b.flac")
    save_small_parakeet(tmp_path / "base", "RNNT")
    with pytest.raises(JobError, match=r"backend\.model\.base: its files have changed"):
        run(job)
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(JobError, match=r"PEFT adapter, and its base model .* is not there"):
        run(changed(job, output=str(tmp_path / "other")))


@pytest.mark.parametrize(
    ("files", "given", "message"),
    [
        (["model.bin", "config.json", "vocabulary.txt"], "", "CTranslate2.*openai/whisper-small"),
        (["p.nemo"], "p.nemo", "NeMo archive.*nvidia/parakeet"),
        (["p.NEMO", "README.md"], "", "NeMo archive"),
        ([], "absent.nemo", "NeMo archive"),
        (["ggml-base.bin"], "ggml-base.bin", r"whisper\.cpp"),
    ],
)
def test_another_format_is_named(tmp_path, monkeypatch, files, given, message):
    for name in files:
        put(tmp_path / "model" / name, '{"alignment_heads": []}')
    (tmp_path / "model").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path / "model")
    with pytest.raises(JobError, match=message):
        run(whisper_job(tmp_path, CLIP, backend__model=given or "."))
