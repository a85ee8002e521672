"""`generate`, and `embed` on an endpoint, through each service's client."""

import base64
import io
import json
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from PIL import Image
from pydantic import TypeAdapter

from shardwork import JobError, Stopped
from shardwork.connectors.errors import SetupError
from shardwork.jobs.config.job import build_backend
from shardwork.jobs.config.load import build_job
from tests.support.chat import ChatModel, chat_job, completion, prompt_of
from tests.support.endpoints import Reply
from tests.support.harness import changed, errors, files, invoke, jsonl, put, rows, run
from tests.support.token_quotas import Bucket

SCHEMA = {"category": ["billing", "bug"], "urgency": "int64"}
GOOD = '{"category": "bug", "urgency": 2}'
REPLIES = {
    "good": completion(GOOD),
    "cut": completion('{"category": "secret', "length"),
    "cut but whole": completion(GOOD, "length"),
    "refused": completion(None, refusal="A secret no."),
    "filtered": completion(None, "content_filter"),
    "prose": completion("It is a secret bug."),
    "off": completion('{"category": "secret", "urgency": 2}'),
    "tool": completion(None, "tool_calls"),
}
TOO_LONG = [
    Reply(400, {"error": {"code": "context_length_exceeded", "message": "Reduce the length."}}),
    Reply(400, {"error": {"message": "This model's maximum context length is 4096 tokens."}}),
    Reply(400, {"message": "The decoder prompt is longer than the maximum model length of 9."}),
    Reply(429, {"error": {"message": "Request too large for gpt-4o on tokens per min (TPM)."}}),
]


def bodies(base, *texts):
    put(base / "in/a.jsonl", jsonl({"id": text, "body": text} for text in texts))


@pytest.fixture(params=["http", "sagemaker", "vertex"])
def server(request):
    return request.getfixturevalue(request.param)


def test_a_record_becomes_a_chat_request_and_its_reply_typed_columns(tmp_path, server):
    put(tmp_path / "in/a.jsonl", jsonl([{"id": 1, "ticket": {"body": "{{ id }} é"}}, {"id": 2}]))
    server.answer = lambda request: completion(GOOD)
    job = chat_job(
        server,
        tmp_path,
        backend__system="Sort tickets.",
        backend__prompt="Body: {{ ticket.body }}",
        backend__schema=SCHEMA,
        backend__request={"params": {"temperature": 0, "top_k": 5}},
        limits__max_failure_rate=0.5,
    )
    summary = run(job)
    (request,) = server.requests
    assert request.path.endswith(("/v1/chat/completions", "/invocations", ":rawPredict"))
    TypeAdapter(CompletionCreateParamsNonStreaming).validate_python(request.json)
    sent = request.json
    assert sent.pop("response_format")["json_schema"]["schema"]["required"] == list(SCHEMA)
    assert sent == {
        "model": "triage",
        "max_tokens": 100,
        "temperature": 0,
        "top_k": 5,
        "messages": [
            {"role": "system", "content": "Sort tickets."},
            {"role": "user", "content": "Body: {{ id }} é"},
        ],
    }
    table = pq.read_table(tmp_path / "out")
    assert table.column_names[5:] == [
        *("text", "finish_reason", "input_tokens", "output_tokens"),
        *SCHEMA,
    ]
    assert table.schema.field("urgency").type == pa.int64()
    assert list(rows(tmp_path / "out")["1"].values())[5:] == [GOOD, "stop", 10, 3, "bug", 2]
    assert errors(tmp_path / "out") == {"2": "invalid_record"}
    assert (summary.input_tokens, summary.output_tokens) == (10, 3)


@pytest.mark.parametrize(
    "more", [{}, {"drop": ["text"]}, {"steps": ["tests.support.steps:without_secrets"]}]
)
def test_a_bad_reply_keeps_its_evidence_and_is_not_sent_again(tmp_path, http, more):
    bodies(tmp_path, *REPLIES, "rejected")
    http.answer = lambda request: REPLIES.get(prompt_of(request), Reply(400))
    job = chat_job(http, tmp_path, backend__schema=SCHEMA, limits__max_failure_rate=1, **more)
    job = changed(job, backend__keep_response=True, backend__rate={"max_concurrency": 1})
    assert run(job).causes == {"bad_response": 7, "rejected": 1}
    sent = Counter(map(prompt_of, http.requests))
    assert {sent[name] for name in REPLIES if name != "good"} == {1}
    written = rows(tmp_path / "out")
    for name, reply in list(REPLIES.items())[1:]:
        row, (choice,) = written[name], reply["choices"]
        kept = row["finish_reason"], row["input_tokens"], row["output_tokens"], row["urgency"]
        assert kept == (choice["finish_reason"], 10, 3, None)
        text = choice["message"].get("refusal") or choice["message"]["content"]
        assert row.get("text") == (None if more else text)
    assert "cut off" in written["cut"]["error_message"]
    assert ("secret" in json.dumps(written, default=str)) == (not more)
    assert not any(b"secret no" in data for data in files(tmp_path / "out/_shardwork").values())
    assert json.loads(invoke("verify", tmp_path / "out", "--json").stdout)["ok"]

    http.answer = lambda request: completion(GOOD)
    summary = run(changed(job, backend__max_tokens=200), retry=True, allow_change=True)
    assert (summary.processed, summary.succeeded) == (8, 9)


def test_a_prompt_that_is_too_long_fails_alone_at_once(tmp_path, server):
    bodies(tmp_path, *"0123", "fine")
    server.answer = lambda r: (
        completion("a") if prompt_of(r) == "fine" else TOO_LONG[int(prompt_of(r))]
    )
    summary = run(chat_job(server, tmp_path, limits__max_failure_rate=0.9))
    assert (summary.causes, summary.requests, summary.throttled) == ({"too_large": 4}, 5, 0)


def test_a_required_field_that_no_record_has_is_refused_before_any_request(tmp_path, http):
    put(
        tmp_path / "in/a.jsonl", jsonl([*[{"id": n} for n in range(200)], {"id": "a", "body": "b"}])
    )
    http.answer = ChatModel()
    with pytest.raises(JobError, match=r"backend\.prompt: there is no field 'bdoy'.*'body'"):
        run(chat_job(http, tmp_path, backend__prompt="{{ bdoy }}"))
    assert not http.requests
    job = chat_job(http, tmp_path, limits__max_failure_rate=1)
    assert run(job, limit=5).failed == 5
    with pytest.raises(JobError, match="no field 'bdoy'"):
        run(changed(job, backend__prompt="{{ bdoy }}"), allow_change=True)
    assert run(job).succeeded == 1


def test_an_image_goes_along_upright_in_a_common_format(tmp_path, http):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (900, 300), "red").save(tmp_path / "in/a.tiff")
    Image.new("RGB", (20, 10), "blue").save(tmp_path / "in/b.png")
    put(tmp_path / "in/c.jpg", "no image")
    records = [{"id": name, "body": name, "photo": name} for name in ("a.tiff", "b.png", "c.jpg")]
    put(tmp_path / "in/a.jsonl", jsonl(records))
    http.answer = lambda request: completion("a")
    job = chat_job(http, tmp_path, backend__request={"max_side": 300}, limits__max_failure_rate=0.5)
    assert run(changed(job, input__media="photo")).causes == {"corrupt": 1}
    sent = {}
    for image, text in map(prompt_of, http.requests):
        kind, data = image["image_url"]["url"].split(",")
        sent[text["text"]] = kind, Image.open(io.BytesIO(base64.b64decode(data))).size
    assert sent == {
        "a.tiff": ("data:image/jpeg;base64", (300, 100)),
        "b.png": ("data:image/png;base64", (20, 10)),
    }
    folder = changed(job, input={"uri": f"{tmp_path}/in", "kind": "image"})
    assert run(changed(folder, backend__prompt="Describe it."), overwrite=True).succeeded == 2


def test_an_exhausted_account_stops_the_run_at_once(tmp_path, http):
    bodies(tmp_path, *map(str, range(60)))
    spent = Reply(429, {"error": {"type": "insufficient_quota", "code": "insufficient_quota"}})
    http.answer = lambda request: completion("a") if len(http.requests) <= 20 else spent
    with pytest.raises(Stopped, match="no quota left") as stop:
        run(chat_job(http, tmp_path, backend__rate={"max_concurrency": 1}))
    summary = stop.value.summary
    assert (summary.succeeded, summary.failed, summary.throttled) == (20, 0, 0)
    assert len(http.requests) == 21


def test_a_token_limit_in_the_headers_is_kept_to(tmp_path, http):
    bodies(tmp_path, *(f"{n} " + "word " * 40 for n in range(200)))
    http.answer = model = ChatModel(window=Bucket(300_000, 1), headers=True)
    assert run(chat_job(http, tmp_path)).succeeded == 200
    assert model.refused <= 2


def test_a_spent_request_quota_in_the_headers_is_waited_for(tmp_path, http):
    bodies(tmp_path, "a", "b")
    headers = {"x-ratelimit-remaining-requests": "0", "x-ratelimit-reset-requests": "700ms"}
    http.answer = lambda request: Reply(200, completion("a"), headers)
    run(chat_job(http, tmp_path, backend__rate={"max_concurrency": 1}))
    first, second = http.requests
    assert second.at - first.at >= 0.7


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"url": "https://api.openai.com/v1"}, "max_completion_tokens"),
        ({"url": "https://mine.openai.azure.com/openai/v1"}, "max_completion_tokens"),
        ({"request": {"params": {"max_completion_tokens": 100}}}, "max_completion_tokens"),
        ({}, "max_tokens"),
    ],
)
def test_the_limit_on_a_reply_has_the_name_that_the_server_takes(tmp_path, http, settings, key):
    job = chat_job(http, tmp_path)
    job["backend"] |= settings
    params = build_backend(build_job(job)).preprocessor(None).settings.params
    assert params == {"model": "triage", key: 100}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend__prompt": None}, "backend.prompt is missing"),
        ({"backend__prompt": "Sort: {body}"}, "write a field as {{ body }}"),
        ({"backend__prompt": "{{ a "}, "backend.prompt, line 1"),
        ({"backend__schema": {"a": [True, False]}}, "in quotes"),
        ({"backend__schema": {"a": []}}, "needs a type"),
        ({"backend__schema": {"a": "text"}}, r"backend.schema.a: a reply cannot hold text"),
        ({"backend__request": {"params": {"n": 2}}}, "no n or stream"),
        ({"backend__request": {"params": {"max_tokens": 5}}}, "one whole number"),
        ({"backend__request": {"body": "a"}}, "has a fixed body"),
        ({"backend__rate": {"requests_per_second": 1, "requests_per_minute": 1}}, "not both"),
        ({"backend__price": {"input_per_milion": 1}}, "Did you mean backend.price.input_per_mil"),
        ({"limits__max_cost": 1}, "needs backend.price"),
        (
            {"limits__max_cost": 1, "backend__price": {"output_per_million": 1}}
            | {"backend__max_tokens": None},
            "needs backend.max_tokens",
        ),
        ({"task": "predict"}, "backend.prompt is only for task: generate or embed"),
        ({"task": "embed", "backend__max_tokens": None, "input__media": "a"}, "input.text"),
        ({"input__text": "body"}, "input.text is only for task: embed or classify"),
        ({"input__kind": "audio"}, "reads image"),
        ({"backend": {}}, "needs a backend, such as .type: openai"),
    ],
)
def test_mistakes_are_refused_by_name(tmp_path, http, settings, message):
    with pytest.raises(SetupError, match=message):
        build_job(chat_job(http, tmp_path, **settings))


def test_a_key_of_the_schema_is_no_secret_and_cannot_be_one_of_the_columns(tmp_path, http):
    bodies(tmp_path, "a")
    http.answer = lambda request: completion('{"password": true}')
    with pytest.raises(JobError, match="two columns named text"):
        run(chat_job(http, tmp_path, backend__schema={"Text": "string"}))
    run(chat_job(http, tmp_path, backend__schema={"password": "bool"}))
    stored = json.loads((tmp_path / "out/_shardwork/job.json").read_text())
    assert (stored["settings"]["backend.schema"], stored["with_secrets"]) == (
        {"password": "bool"},
        [],
    )


@pytest.mark.parametrize("as_base64", [False, True])
def test_texts_are_embedded_in_batches_whatever_the_order_of_the_reply(tmp_path, server, as_base64):
    def embed(request):
        texts = request.json["input"]
        if "q: 13" in texts:
            return TOO_LONG[1]
        time.sleep(0.01)
        vectors = [np.array([int(text[3:]), 0.5], np.float32) for text in texts]
        vectors = [base64.b64encode(one).decode() if as_base64 else one.tolist() for one in vectors]
        data = [{"index": index, "embedding": one} for index, one in enumerate(vectors)]
        return {"data": data[::-1], "usage": {"prompt_tokens": 2 * len(texts)}}

    bodies(tmp_path, *map(str, range(100)))
    server.answer = embed
    job = chat_job(server, tmp_path, task="embed", input__text="body", backend__max_tokens=None)
    summary = run(changed(job, backend__prompt="q: ", backend__price={"input_per_million": 1e4}))
    assert server.requests[0].path.endswith(("/v1/embeddings", "/invocations", ":rawPredict"))
    assert errors(tmp_path / "out") == {"13": "too_large"}
    found = {id: row["embedding"] for id, row in rows(tmp_path / "out").items() if id != "13"}
    assert found == {str(n): [n, 0.5] for n in range(100) if n != 13}
    assert (summary.requests < 20, summary.input_tokens, summary.cost) == (True, 198, 1.98)
