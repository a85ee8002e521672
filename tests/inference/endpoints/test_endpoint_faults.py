"""Each service's errors through its real client, stops that lose no answer, and secrets."""

import itertools
import json
import logging
import time
from collections import Counter

import pytest

from shardwork import JobError, Stopped, TooManyFailures
from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.status import job_to_retry
from tests.support import harness
from tests.support.endpoints import RESET, UNFRAMED, Endpoint, Reply, aws_error, google_error
from tests.support.harness import changed, errors, files, numbered, put, rows, tuned

CUT_SHORT = Reply(200, b'{"a"', {"Content-Length": 99, "Connection": "close"})


def run(job, **options):
    """Runs the job with a hundredth of the usual waits between retries."""
    return harness.run(job, stores=tuned(backoff_scale=0.01), **options)


def ids_in(request):
    return [one["id"] for one in request.json.get("instances", [request.json])]


def failing(server, fault, when):
    """`when(ids)` says whether a request gets the fault."""
    usual = server.answer
    server.answer = lambda request: fault if when(ids_in(request)) else usual(request)


def model_error(status):
    return aws_error(424, "ModelError", OriginalStatusCode=status, OriginalMessage="why")


def quota_error(**what):
    return Reply(429, {"error": {"message": "why", **what}})


@pytest.fixture
def server(request, tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40))
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("server", "fault", "cause", "tries"),
    [
        ("http", Reply(400, b"why"), "rejected", 1),
        ("http", Reply(422, {"detail": "why"}), "rejected", 1),
        ("http", Reply(413, b"why"), "too_large", 1),
        ("http", Reply(500, b"why"), "unavailable", 10),
        ("http", Reply(404, b"why"), "rejected", 5),
        ("http", Reply(401, b"why"), "rejected", 5),
        ("http", Reply(302, b"", {"Location": "/why"}), "rejected", 5),
        ("http", Reply(400, b"<html>why</html>"), "rejected", 3),
        ("http", Reply(200, b"<html>why</html>"), "bad_response", 3),
        ("sagemaker", aws_error(403, "AccessDeniedException", "why"), "rejected", 5),
        ("vertex", google_error(401, "UNAUTHENTICATED", "why"), "rejected", 5),
        ("sagemaker", model_error(415), "rejected", 1),
        ("sagemaker", model_error(413), "too_large", 1),
        ("sagemaker", model_error(500), "model_error", 3),
        ("sagemaker", model_error(0), "timeout", 2),
        ("vertex", google_error(400, "INVALID_ARGUMENT", "why"), "rejected", 1),
    ],
    indirect=["server"],
)
def test_a_row_at_fault(tmp_path, server, fault, cause, tries):
    failing(server, fault, lambda ids: "7" in ids)
    assert run(server.job(tmp_path)).complete
    assert errors(tmp_path / "out") == {"7": cause}
    assert "why" in rows(tmp_path / "out")["7"]["error_message"]
    assert tries <= sum("7" in ids_in(request) for request in server.requests) <= tries * 1.4


@pytest.mark.parametrize(
    ("server", "fault"),
    [
        *(("http", Reply(status)) for status in (408, 429, 500, 502, 503, 504)),
        *(("http", fault) for fault in (RESET, CUT_SHORT, quota_error(code="slow_down"))),
        ("http", Reply(200, b'{"a": [1, 2', UNFRAMED)),
        *(("sagemaker", fault) for fault in (RESET, CUT_SHORT, model_error(429), model_error(503))),
        ("sagemaker", aws_error(400, "ThrottlingException")),
        ("sagemaker", aws_error(429, "ModelNotReadyException")),
        ("sagemaker", aws_error(400, "ValidationError", "The component has no capacity.")),
        ("sagemaker", aws_error(500, "InternalFailure")),
        ("sagemaker", aws_error(530, "InternalDependencyException")),
        ("vertex", Reply(429, b"Model is not yet ready for inference.")),
    ],
    indirect=["server"],
)
def test_a_transient_error_costs_no_row(tmp_path, server, fault):
    calls = itertools.count()
    failing(server, fault, lambda ids: next(calls) < 9)
    summary = run(server.job(tmp_path))
    assert (summary.succeeded, summary.failed) == (40, 0)
    # No client tries again behind the quota's back.
    assert summary.requests == len(server.requests)


@pytest.mark.parametrize(
    ("server", "fault", "message"),
    [
        ("http", Reply(401), "check the credentials"),
        ("http", Reply(404), "check its address"),
        ("http", quota_error(code="insufficient_quota"), "no quota left"),
        ("http", quota_error(code=None, type="project_spend_limit_exceeded"), "no quota left"),
        ("sagemaker", aws_error(403, "AccessDeniedException", "not you"), "not you"),
        ("sagemaker", aws_error(400, "ValidationError", "Endpoint not found"), "not found"),
        ("sagemaker", aws_error(403, "ExpiredTokenException"), "Renew the AWS credentials"),
        ("vertex", google_error(403, "PERMISSION_DENIED"), "PERMISSION_DENIED"),
    ],
    indirect=["server"],
)
def test_a_fatal_error_midway_keeps_the_answers_and_fails_no_row(tmp_path, server, fault, message):
    calls, usual = itertools.count(), server.answer
    failing(server, fault, lambda ids: next(calls) >= 25)
    job = server.job(tmp_path, backend__rate={"max_concurrency": 1}, resources__unit_rows=20)
    with pytest.raises(Stopped, match=message) as stop:
        run(job)
    summary = stop.value.summary
    assert (summary.succeeded, summary.failed, summary.pending) == (25, 0, 15)
    server.answer = usual
    assert run(job).requests == 15
    assert len(rows(tmp_path / "out")) == 40


@pytest.mark.parametrize("status", [400, 500])
def test_a_row_that_fails_its_batch_is_isolated(tmp_path, vertex, status):
    put(tmp_path / "in/a.jsonl", numbered(64))
    failing(vertex, Reply(status), lambda ids: {"5", "40"} & set(ids))
    run(vertex.job(tmp_path, backend__request__batch_size=16))
    assert set(errors(tmp_path / "out")) == {"5", "40"}
    good = [(id, row) for id, row in rows(tmp_path / "out").items() if not row["error"]]
    assert all(json.loads(row["prediction"])["id"] == id for id, row in good)


def test_a_row_that_fails_by_chance_inside_a_good_batch_is_sent_again(tmp_path, vertex):
    put(tmp_path / "in/a.jsonl", numbered(8))
    usual, first = vertex.answer, [{"predictions": [{}, *({"id": str(n)} for n in range(1, 8))]}]
    vertex.answer = lambda request: first.pop() if first else usual(request)
    job = vertex.job(tmp_path, backend__request__batch_size=8, backend__response={"n": "id"})
    assert (run(job).succeeded, len(vertex.requests)) == (8, 2)


def test_rows_that_are_always_throttled_fail(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(200))
    bad = {"7", "76", "120", "199"}
    failing(http, Reply(429), lambda ids: bad & set(ids))
    assert run(http.job(tmp_path)).succeeded == 196
    assert errors(tmp_path / "out") == dict.fromkeys(bad, "unavailable")


def test_rows_from_elsewhere_show_that_the_first_are_bad(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(60))
    failing(http, Reply(500), lambda ids: int(ids[0]) < 24)
    run(http.job(tmp_path, resources__unit_rows=24, limits__max_failure_rate=0.5))
    assert errors(tmp_path / "out") == {str(row): "unavailable" for row in range(24)}


def test_a_reply_with_no_length_is_cut_short_only_inside_its_json(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(6))
    lines = {"content_type": "application/jsonlines", "batch_size": 3}
    job = http.job(tmp_path, backend__request=lines, limits__outage_timeout=0.2)
    http.answer = lambda request: Reply(200, request.body[:-4], UNFRAMED)
    with pytest.raises(Stopped, match=r"kept failing.*cut short"):
        run(job)
    http.answer = lambda request: Reply(200, request.body, UNFRAMED)
    assert run(job).succeeded == 6


def test_a_maintenance_page_is_waited_out_when_the_old_input_is_gone(tmp_path, http):
    old = put(tmp_path / "in/a.jsonl", numbered(3))
    run(http.job(tmp_path))
    old.unlink()
    put(tmp_path / "in/b.jsonl", numbered(5, "b"))
    calls = itertools.count()
    failing(http, Reply(200, b"<html>Back soon</html>"), lambda ids: next(calls) < 18)
    assert run(http.job(tmp_path)).complete
    assert (len(rows(tmp_path / "out")), errors(tmp_path / "out")) == (8, {})


def test_a_call_that_hangs(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(20))
    http.answer = lambda request: time.sleep(2 * (request.json["id"] == "3")) or {}
    run(http.job(tmp_path, limits__row_timeout=0.5))
    assert errors(tmp_path / "out") == {"3": "timeout"}


def test_an_outage_stops_the_run_in_the_end(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(100))
    http.answer = lambda request: Reply(503, b"maintenance")
    with pytest.raises(Stopped, match=r"kept failing for 1 s.*maintenance") as stop:
        run(http.job(tmp_path, limits__outage_timeout=1))
    assert (stop.value.summary.rows, stop.value.summary.pending) == (0, 100)


def test_an_outage_of_error_objects_in_batches(tmp_path, vertex):
    put(tmp_path / "in/a.jsonl", numbered(400))
    calls, usual = itertools.count(), vertex.answer
    broken = {"predictions": [{"error": "model not loaded"}] * 8}
    vertex.answer = lambda request: broken if 5 <= next(calls) < 30 else usual(request)
    job = vertex.job(tmp_path, backend__request__batch_size=8, backend__response={"n": "id"})
    summary = run(changed(job, backend__rate={"max_concurrency": 1}, resources__unit_rows=400))
    assert summary.succeeded == 400


def test_a_crashing_container_fails_no_row_when_the_old_input_is_gone(tmp_path, sagemaker):
    old = put(tmp_path / "in/a.jsonl", numbered(3))
    job = sagemaker.job(tmp_path, limits__outage_timeout=1)
    run(job)
    old.unlink()
    put(tmp_path / "in/b.jsonl", numbered(30, "b"))
    sagemaker.answer = lambda request: Reply(500)
    with pytest.raises(Stopped, match="kept failing"):
        run(job)
    assert not errors(tmp_path / "out")


def test_a_firewalls_page_for_one_row_or_for_all(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(20))
    job, page = http.job(tmp_path), Reply(403, b"<html>Blocked</html>")
    failing(http, page, lambda ids: "19" in ids)
    run(job)
    assert errors(tmp_path / "out") == {"19": "rejected"}
    http.answer = lambda request: page
    with pytest.raises(Stopped, match="check the credentials"):
        run(job, overwrite=True)


def test_retrying_a_row_that_always_fails_finds_a_good_one_in_the_output(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(20))
    failing(http, Reply(500), lambda ids: "7" in ids)
    job = http.job(tmp_path, limits__outage_timeout=20)
    run(job)
    with pytest.raises(TooManyFailures):
        run(job, retry=True)
    assert errors(tmp_path / "out") == {"7": "unavailable"}


@pytest.mark.parametrize("retry", [False, True])
def test_the_budget_stops_a_run_and_no_request_is_paid_twice(tmp_path, http, retry):
    put(tmp_path / "in/a.jsonl", numbered(50))
    job = http.job(tmp_path, limits__max_requests=12, resources__unit_rows=20)
    if retry:
        http.answer, usual = lambda request: Reply(400), http.answer
        run(changed(job, limits={"max_failure_rate": 1}))
        http.answer, http.requests = usual, []
    for done in (12, 24, 36, 48):
        with pytest.raises(Stopped, match=r"limits\.max_requests") as stop:
            run(job, retry=retry)
        assert (stop.value.summary.succeeded, stop.value.summary.requests) == (done, 12)
        assert not (tmp_path / "out/_SUCCESS").exists()
    assert run(changed(job, limits__max_requests=2), retry=retry).complete
    assert Counter(one.json["id"] for one in http.requests) == Counter(
        rows(tmp_path / "out").keys()
    )


def test_with_no_rate_eight_calls_are_in_flight_and_the_summary_says_so(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(200))
    http.answer = lambda request: time.sleep(0.05) or {}
    job = http.job(tmp_path, resources__unit_rows=200)
    assert "8 calls in flight" in run(job).limited_by
    assert http.most_in_flight == 8
    assert not run(changed(job, backend__rate={"max_concurrency": 20}), overwrite=True).limited_by
    assert 8 < http.most_in_flight <= 20


def test_vertex_tokens_are_renewed(tmp_path, vertex, monkeypatch):
    put(tmp_path / "in/a.jsonl", numbered(60))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", vertex.service_account(tmp_path))
    usual = vertex.answer

    def revoking(request):
        if ids_in(request) in (["15"], ["45"]):
            vertex.tokens.clear()
        return usual(request)

    vertex.answer = revoking
    job = vertex.job(tmp_path, backend__rate={"requests_per_second": 50})
    assert run(job).succeeded == 60
    # One is the driver's.
    assert vertex.issued == 4

    # google-auth renews a token some minutes before it expires, so these never meet a 401.
    vertex.answer, vertex.lifetime = usual, 60
    assert run(job, overwrite=True, limit=5).requests == 5
    assert vertex.issued == 4 + 1 + 5

    vertex.answer = lambda request: google_error(401, "", request.headers["Authorization"])
    with pytest.raises(Stopped, match=r"credentials are refused.*Bearer <secret>"):
        run(job)


def test_missing_credentials_and_an_unknown_endpoint(tmp_path, sagemaker, monkeypatch):
    put(tmp_path / "in/a.jsonl", numbered(30))
    with pytest.raises(Stopped, match="Endpoint other of account 1 not found"):
        run(sagemaker.job(tmp_path, backend__endpoint="other"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Stopped, match="Unable to locate credentials"):
        run(sagemaker.job(tmp_path))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    with pytest.raises(JobError, match=r"backend\.region is missing"):
        run(sagemaker.job(tmp_path))


def test_secrets_stay_out_of_the_output_and_may_change(tmp_path, http, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("shardwork"), "handlers", [caplog.handler])
    put(tmp_path / "in/a.jsonl", numbered(20))

    def echo(request):
        token = request.headers["Authorization"].split()[1]
        echoed = f"{request.path.partition('=')[2]} {'.' * 380} {token}"
        return Reply(400, echoed.encode()) if request.json["id"] == "1" else {}

    http.answer = echo
    url, headers = f"{http.url}/?key=query-hunter2", {"Authorization": "Bearer hunter2-header"}
    job = http.job(tmp_path, backend__url=url, backend__headers=headers)
    run(job)
    message = rows(tmp_path / "out")["1"]["error_message"]
    assert message.count("<secret>") == 2
    assert not [path for path, data in files(tmp_path / "out").items() if b"hunter" in data]
    assert "hunter" not in message + caplog.text

    with pytest.raises(SetupError, match=r"secrets in backend\.headers, backend\.url"):
        job_to_retry(f"{tmp_path}/out", [])
    other = {"url": f"{http.url}/?key=other", "headers": {"X-Key": "new"}, "rate": "auto"}
    assert run(changed(job, backend=http.backend | other)).complete
    with pytest.raises(JobError, match=r"backend\.request\.params"):
        run(changed(job, backend__request__params={"a": 1}))


@pytest.fixture
def proxy(tmp_path, http, monkeypatch):
    """The server as the proxy, named with no scheme. Nothing listens at the endpoint's address."""
    put(tmp_path / "in/a.jsonl", numbered(3))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "https_proxy"):
        monkeypatch.setenv(name, http.url.replace("http://", "me:hunter2@"))
    return http


def test_a_proxy_with_no_scheme_is_used(tmp_path, proxy):
    assert run(proxy.job(tmp_path, backend__url="http://127.0.0.1:9/predict")).succeeded == 3
    assert {request.path for request in proxy.requests} == {"http://127.0.0.1:9/predict"}


@pytest.mark.parametrize(
    "backend",
    [
        {"type": "http", "url": "http://127.0.0.1:9/"},
        {"type": "http", "url": "https://127.0.0.1:9/"},
        {"type": "sagemaker", "endpoint": "model", "endpoint_url": "https://127.0.0.1:9"},
    ],
)
def test_a_proxy_that_refuses_stops_the_run(tmp_path, proxy, backend):
    proxy.answer = lambda request: Reply(407)
    with pytest.raises(Stopped, match=r"check HTTPS_PROXY.*407") as stop:
        run(proxy.job(tmp_path, backend=backend, limits__outage_timeout=20))
    assert "hunter2" not in str(stop.value)


def test_a_proxy_of_another_kind_is_named(tmp_path, proxy, monkeypatch):
    monkeypatch.setenv("http_proxy", "socks5://127.0.0.1:9")
    with pytest.raises(Stopped, match="HTTP_PROXY cannot be used"):
        run(proxy.job(tmp_path))


def test_a_redirect_is_followed_only_on_the_same_host(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(20))
    job = http.job(tmp_path, backend__headers={"X-Api-Key": "hunter2"})
    with Endpoint() as elsewhere:
        http.answer = lambda request: Reply(307, b"", {"Location": elsewhere.url})
        with pytest.raises(Stopped, match=f"redirects to {elsewhere.url}"):
            run(job)
        assert not elsewhere.requests
    moved = Reply(307, b"", {"Location": "/predict/"})
    http.answer = lambda request: {} if request.path.endswith("/") else moved
    assert run(job).succeeded == 20


def test_one_row_that_is_told_to_wait_an_hour_stops_no_other(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(200))
    later = Reply(429, headers={"Retry-After": "3600"})
    http.answer = lambda request: later if request.json["id"] == "7" else {"ok": 1}
    assert run(http.job(tmp_path)).succeeded == 199
    assert errors(tmp_path / "out") == {"7": "unavailable"}

    put(tmp_path / "in/b.jsonl", numbered(500, "b"))
    http.answer, before = lambda request: later, len(http.requests)
    with pytest.raises(Stopped, match="asks for a wait of 3600 s"):
        run(http.job(tmp_path))
    assert (len(errors(tmp_path / "out")), len(http.requests) - before < 100) == (1, True)
