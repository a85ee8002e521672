"""`embed` and `classify` on the torch backend, against sentence-transformers and the pipelines."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from shardwork import JobError
from shardwork.inference.models.files import HubFiles
from shardwork.jobs.config.load import build_job, read_job
from shardwork.jobs.deploy.serve import load_service
from tests.support.harness import changed, errors, invoke, job_file, jsonl, put, rows, run

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
VIT = "google/vit-base-patch16-224"
TEXTS = [
    "A wonderful film.",
    "",
    "  The Plot drags, and the acting is worse.\n",
    "Ein schöner Tag 🙂 你好",
    "I have seen better, but I have certainly seen much, much worse in my time.",
    "long and dull " * 300,
    "good " * 200_000,
    " " * 100_000 + "late but lovely",
]


def text_job(base, task, texts=TEXTS, **backend):
    records = ({"id": n, "doc": {"text": text}} for n, text in enumerate(texts))
    put(base / "in/a.jsonl", jsonl(records))
    given = {"uri": f"{base}/in", "id": "id", "text": "doc.text"}
    return {"task": task, "input": given, "output": f"{base}/out", "backend": backend}


def column(job, name):
    written = rows(job["output"])
    return [written[id][name] for id in sorted(written)]


@pytest.fixture(scope="module")
def tiny_bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(num_hidden_layers=2, max_position_embeddings=64, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM, do_lower_case=False).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def photos(tmp_path, data):
    (tmp_path / "photos").mkdir()
    for path in sorted(data.glob("detection/images/*"))[:3]:
        shutil.copy(path, tmp_path / "photos")
    return sorted(tmp_path.glob("photos/*"))


def photo_job(base, task, **backend):
    return {"task": task, "input": f"{base}/photos", "output": f"{base}/out", "backend": backend}


@pytest.mark.parametrize(
    ("model", "truncated"),
    [(MINILM, 2), pytest.param("intfloat/e5-small-v2", 2, marks=pytest.mark.slow)],
)
def test_embeddings_are_those_of_sentence_transformers(tmp_path, model, truncated):
    job = text_job(tmp_path, "embed", model=model)
    assert run(job).truncated == truncated
    expected = SentenceTransformer(model, device="cpu").encode(TEXTS)
    assert np.abs(np.array(column(job, "embedding")) - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("pooling", "after", "options"),
    [
        ({"pooling_mode": "cls"}, [], {}),
        ({"pooling_mode": ("max", "mean_sqrt_len_tokens", "lasttoken")}, [], {"truncate_dim": 70}),
        (
            {"pooling_mode": "weightedmean", "include_prompt": False},
            [(modules.Dense, 32, 8), (modules.Normalize,)],
            {"prompts": {"doc": "A passage: "}, "default_prompt_name": "doc"},
        ),
    ],
)
def test_a_saved_models_own_settings_are_honoured_also_in_its_container(
    tmp_path, tiny_bert, pooling, after, options, monkeypatch
):
    parts = [modules.Transformer(tiny_bert, max_seq_length=16), modules.Pooling(32, **pooling)]
    parts += [kind(*arguments) for kind, *arguments in after]
    SentenceTransformer(modules=parts, device="cpu", **options).save(
        f"{tmp_path}/model", create_model_card=False
    )
    expected = SentenceTransformer(f"{tmp_path}/model", device="cpu").encode(TEXTS)
    job = text_job(tmp_path, "embed", model=f"{tmp_path}/model")
    assert run(job).truncated == 3
    assert np.abs(np.array(column(job, "embedding")) - expected).max() < 1e-4

    rendered = invoke("render", "container", job_file(tmp_path, job), tmp_path / "image")
    assert rendered.returncode == 0, rendered.stderr
    shutil.rmtree(tmp_path / "model")
    monkeypatch.chdir(tmp_path / "image")
    service = load_service(read_job("job.yaml", for_serving=True))
    body = json.dumps([{"doc": {"text": TEXTS[0]}}, TEXTS[5], {"doc": 1}]).encode()
    *answers, error = service.answer(service.dialect.parse(body, "application/json"))
    answers = list(map(json.loads, answers))
    assert np.allclose([one["embedding"] for one in answers], expected[[0, 5]], atol=1e-4)
    assert ([one.get("truncated") for one in answers], error.cause) == (
        [None, True],
        "invalid_record",
    )


@pytest.mark.parametrize("family", ["convbert", "data2vec-text"])
def test_padding_and_offset_positions_change_no_answer(tmp_path, tiny_bert, family):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, max_position_embeddings=66, **sizes)
    transformers.AutoModel.from_config(config).save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(tmp_path / "model")
    job = text_job(tmp_path, "embed", TEXTS[:6], model=f"{tmp_path}/model")
    assert run(job).succeeded == 6
    alone = SentenceTransformer(f"{tmp_path}/model", device="cpu").encode(TEXTS[:5], batch_size=1)
    assert np.abs(np.array(column(job, "embedding")[:5]) - alone).max() < 1e-4


def test_a_plain_model_is_mean_pooled_after_the_jobs_prompt(tmp_path, tiny_bert):
    job = text_job(tmp_path, "embed", model=tiny_bert, prompt="query: ")
    run(job)
    expected = SentenceTransformer(tiny_bert, device="cpu").encode(TEXTS, prompt="query: ")
    assert np.abs(np.array(column(job, "embedding")) - expected).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("modules.json", lambda old: [*old, {"type": "mine.Module", "path": ""}], "mine.Module"),
        ("modules.json", lambda old: {}, "cannot follow"),
        ("1_Pooling/config.json", lambda old: {"pooling_mode": "attention"}, "attention"),
        ("1_Pooling/config.json", None, "1_Pooling, which has no config.json"),
        ("sentence_bert_config.json", lambda old: {"transformer_task": "fill-mask"}, "_task"),
        ("tokenizer.json", None, "no tokenizer"),
    ],
)
def test_a_model_that_cannot_be_followed_is_refused(tmp_path, tiny_bert, name, change, message):
    SentenceTransformer(tiny_bert, device="cpu").save(f"{tmp_path}/model", create_model_card=False)
    path = tmp_path / "model" / name
    path.write_text(json.dumps(change(json.loads(path.read_text())))) if change else path.unlink()
    with pytest.raises(JobError, match=message):
        run(text_job(tmp_path, "embed", model=f"{tmp_path}/model"))


def test_a_row_with_no_text_fails_alone_and_a_misspelled_field_is_refused(tmp_path, tiny_bert):
    job = text_job(tmp_path, "embed", ["a", None, 5, ["a"], "\ud800"], model=tiny_bert)
    with pytest.raises(JobError, match=r"input\.text: there is no field 'text'"):
        run(changed(job, input__text="text"))
    run(changed(job, limits__max_failure_rate=1))
    assert errors(job["output"]) == dict.fromkeys("123", "invalid_record")


def assert_same_labels(job, expected):
    for labels, theirs in zip(column(job, "labels"), expected, strict=True):
        assert [one["label"] for one in labels] == [one["label"] for one in theirs]
        scores = [one["score"] for one in theirs]
        assert [one["score"] for one in labels] == pytest.approx(scores, abs=1e-4)
    assert column(job, "label") == [theirs[0]["label"] for theirs in expected]
    assert column(job, "score") == [labels[0]["score"] for labels in column(job, "labels")]


def test_the_labels_of_texts_are_the_pipelines(tmp_path):
    job = text_job(tmp_path, "classify")
    assert run(job).truncated == 2
    pipeline = transformers.pipeline("text-classification", SST, device="cpu")
    assert_same_labels(job, pipeline(TEXTS, top_k=5, truncation=True))


@pytest.mark.parametrize(
    "config",
    [
        transformers.BertConfig(problem_type="multi_label_classification"),
        transformers.BertConfig(problem_type="regression"),
        transformers.GPT2Config(vocab_size=30522),
        transformers.GPT2Config(vocab_size=30522, pad_token_id=0),
    ],
)
def test_other_heads_and_decoders_are_scored_as_by_the_pipeline(tmp_path, tiny_bert, config):
    config.update({"hidden_size": 24, "num_hidden_layers": 1, "num_labels": 3})
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    model.save_pretrained(tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(tiny_bert).save_pretrained(tmp_path / "model")
    job = text_job(tmp_path, "classify", TEXTS[:5], model=f"{tmp_path}/model", top_k=2)
    run(job)
    pipeline = transformers.pipeline("text-classification", f"{tmp_path}/model", device="cpu")
    assert_same_labels(job, pipeline(TEXTS[:5], top_k=2))


@pytest.mark.parametrize(
    "model", ["microsoft/resnet-50", pytest.param(VIT, marks=pytest.mark.slow)]
)
def test_the_labels_of_photos_are_the_pipelines(tmp_path, photos, model):
    job = photo_job(tmp_path, "classify", model=model, top_k=3)
    run(job)
    pipeline = transformers.pipeline("image-classification", model, device="cpu")
    assert_same_labels(job, pipeline(list(map(str, photos)), top_k=3))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["facebook/dinov2-small", VIT, "microsoft/resnet-50"])
def test_a_photos_embedding_is_the_models_pooled_output_or_its_first_token(tmp_path, photos, model):
    job = photo_job(tmp_path, "embed", model=model)
    run(job)
    images = [Image.open(path).convert("RGB") for path in photos]
    inputs = transformers.AutoImageProcessor.from_pretrained(model)(images, return_tensors="pt")
    with torch.inference_mode():
        output = transformers.AutoModel.from_pretrained(model)(**inputs)
    expected = output.last_hidden_state[:, 0] if model == VIT else output.pooler_output.flatten(1)
    assert np.abs(np.array(column(job, "embedding")) - expected.numpy()).max() < 1e-3


@pytest.mark.slow
def test_a_two_tower_model_embeds_texts_and_photos_in_one_space(tmp_path, tiny_bert, photos):
    small = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    small["num_attention_heads"] = 2
    config = transformers.CLIPConfig(
        text_config={**small, "eos_token_id": 102}, vision_config=small, projection_dim=6
    )
    model = transformers.CLIPModel(config).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    processor = transformers.CLIPImageProcessor()
    for part in (model, tokenizer, processor):
        part.save_pretrained(tmp_path / "model")
    texts = text_job(tmp_path, "embed", TEXTS[:1], model=f"{tmp_path}/model")
    images = changed(photo_job(tmp_path, "embed", **texts["backend"]), output=f"{tmp_path}/images")
    run(texts), run(images)
    ids = tokenizer(TEXTS[:1], return_tensors="pt")["input_ids"]
    with torch.inference_mode():
        both = model(ids, **processor(Image.open(photos[0]), return_tensors="pt"))
    for job, expected in ((texts, both.text_embeds), (images, both.image_embeds)):
        vector = np.array(column(job, "embedding")[0])
        assert np.allclose(vector / np.linalg.norm(vector), expected[0], atol=1e-4)


@pytest.mark.parametrize("precision", ["int8", "bfloat16"])
def test_fast_embeddings_are_close_and_keep_their_precision(tmp_path, precision, monkeypatch):
    loader = "shardwork.inference.models.encoders.loading.EncoderLoader.fast_precision"
    monkeypatch.setattr(loader, lambda *arguments: precision)
    exact = text_job(tmp_path, "embed", TEXTS[:6])
    fast = changed(exact, backend__mode="fast", output=f"{tmp_path}/fast")
    run(exact), run(fast)
    stored = json.loads((tmp_path / "fast/_shardwork/job.json").read_text())
    result = json.loads(invoke("compare", exact["output"], fast["output"], "--json").stdout)
    assert (stored["precision"], result["mean_cosine"] > 0.99) == (precision, True)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda base: text_job(base, "classify", model=MINILM), "needs a model ForSequenceClass"),
        (lambda base: photo_job(base, "classify", model=SST), "For text, set input.text"),
        (lambda base: photo_job(base, "embed", model=MINILM), "cannot read images"),
        (lambda base: text_job(base, "embed", model=VIT), "no tokenizer"),
    ],
)
def test_a_model_for_something_else_is_refused(tmp_path, photos, job, message):
    with pytest.raises(JobError, match=message):
        run(job(tmp_path))


def test_each_kind_of_input_has_its_default_model(tmp_path):
    assert build_job(text_job(tmp_path, "embed")).backend.model == MINILM
    assert build_job(photo_job(tmp_path, "classify")).backend.model == VIT


def test_a_hub_model_loads_from_a_mirror_that_lists_no_files(monkeypatch):
    import httpx
    from huggingface_hub.errors import HfHubHTTPError

    def no_listing(*arguments, **options):
        request = httpx.Request("GET", "http://127.0.0.1")
        raise HfHubHTTPError("Not found", response=httpx.Response(404, request=request))

    monkeypatch.setattr("shardwork.inference.models.files.snapshot_download", no_listing)
    folder = HubFiles(MINILM, None).folder()
    assert {"model.safetensors", "tokenizer.json"} <= {path.name for path in folder.iterdir()}
