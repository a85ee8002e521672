"""What a cloud job wrote is kept until it has been read and committed, and is paid for once."""

import time

import pytest

from shardwork import Stopped
from shardwork.connectors.errors import StoreError
from shardwork.connectors.stores.client import connect_driver
from tests.jobs.cloud_batch.test_cloud_batch import check_complete
from tests.support.batch_services import NAME_IN_USE
from tests.support.endpoints import aws_error, google_error
from tests.support.harness import errors, numbered, put, rows, run, tuned, wait_for

SLOW = pytest.mark.slow


class Misreading:
    """A store driver that has a fault with the files of a cloud job's output."""

    def __init__(self, driver, fault):
        self._driver, self._fault = driver, fault

    def __getattr__(self, name):
        return getattr(self._driver, name)

    def page(self, prefix, *arguments):
        page = self._driver.page(prefix, *arguments)
        if "/out/" not in prefix.partition("/staging/")[2]:
            return page
        if self._fault == "listing denied":
            raise StoreError("denied", "AccessDenied")
        answers = [entry for entry in page.entries if entry.size and "error" not in entry.uri]
        hidden = {"empty listing": page.entries, "short listing": answers[:1]}.get(self._fault, [])
        return page._replace(entries=[entry for entry in page.entries if entry not in hidden])

    def read(self, uri, start, length):
        data = self._driver.read(uri, start, length)
        if self._fault == "short read" and "/out/" in uri.partition("/staging/")[2]:
            return b"" if start else data[:-5]
        return data


@pytest.mark.parametrize(
    ("cloud", "fault", "bad"),
    [
        ("transform", "empty listing", []),
        ("transform", "short listing", [5]),
        ("prediction", "short listing", []),
        pytest.param("transform", "empty listing", [5], marks=SLOW),
        pytest.param("transform", "listing denied", [], marks=SLOW),
        pytest.param("transform", "short read", [], marks=SLOW),
        pytest.param("prediction", "empty listing", [5], marks=SLOW),
        pytest.param("prediction", "listing denied", [], marks=SLOW),
        pytest.param("prediction", "short read", [], marks=SLOW),
    ],
)
def test_output_that_is_not_all_there_is_collected_later(tmp_path, request, cloud, fault, bad):
    service = request.getfixturevalue(cloud)
    put(tmp_path / "in/a.jsonl", numbered(6, **{"raise": bad}))
    job = service.job(
        tmp_path, resources__unit_rows=2, backend__request__batch_size=2, limits__max_failure_rate=1
    )
    with pytest.raises(Stopped, match=f"is kept in {service.bucket.uri}/staging/shardwork-"):
        run(job, tuned(lambda scheme: Misreading(connect_driver(scheme), fault)))
    assert (len(service.jobs), errors(tmp_path / "out")) == (1, {})
    run(job)
    check_complete(tmp_path, 6, failed=bad)
    assert (len(service.jobs), service.staged) == (1 + len(bad), [])


@pytest.mark.slow
@pytest.mark.parametrize("bad", [[], pytest.param([3], marks=SLOW)])
def test_output_names_of_an_unknown_layout_are_kept_until_they_are_renamed(
    tmp_path, transform, bad
):
    put(tmp_path / "in/a.jsonl", numbered(4, **{"raise": bad}))
    job = transform.job(tmp_path, resources__unit_rows=2, limits__max_failure_rate=1)
    transform.output_name = lambda name: f"{name.replace('/', '+')}.result"
    for _ in range(2):
        with pytest.raises(Stopped, match="named after no single input"):
            run(job)
    assert rows(tmp_path / "out") == {}
    del transform.output_name
    for key in (key for key in transform.staged if key.endswith(".result")):
        renamed = key.replace("+", "/").replace(".result", ".out")
        transform.bucket.put(renamed, transform.bucket.get(key))
        connect_driver("s3").delete(f"{transform.bucket.uri}/{key}")
    run(job)
    check_complete(tmp_path, 4, failed=bad)
    assert len(transform.jobs) == 1 + len(bad)


@pytest.mark.parametrize("change", [(b'"key"', b'"name"'), ("prediction.results", "answers")])
def test_predictions_that_match_no_request_are_kept(tmp_path, prediction, change):
    put(tmp_path / "in/a.jsonl", numbered(3))
    store = prediction.bucket.put

    def put_changed(key, data):
        is_name = isinstance(change[0], str)
        store(key.replace(*change) if is_name else key, data if is_name else data.replace(*change))

    prediction.bucket.put = put_changed
    with pytest.raises(Stopped, match="can be matched to a request"):
        run(prediction.job(tmp_path))
    assert len(prediction.jobs) == 1
    assert sum("-of-" in key for key in prediction.staged) == 4


def test_one_404_does_not_end_a_running_job(tmp_path, prediction):
    put(tmp_path / "in/a.jsonl", numbered(3))
    respond, lies = prediction.respond, [google_error(404, "NOT_FOUND")]
    prediction.respond = lambda request: (
        lies.pop() if lies and "/batchPredictionJobs/0" in request.path else respond(request)
    )
    answer = prediction.run
    prediction.run = lambda job: [wait_for(lambda: not lies), time.sleep(0.3), answer(job)]
    run(prediction.job(tmp_path))
    check_complete(tmp_path, 3)
    assert (len(prediction.jobs), lies) == (1, [])


def test_a_name_in_use_is_a_job_even_if_it_is_not_found_at_once(tmp_path, transform):
    put(tmp_path / "in/a.jsonl", numbered(3))
    respond, lies = transform.respond, [aws_error(400, "ValidationException", "Could not find.")]
    transform.hook = lambda step: NAME_IN_USE if step == "created" else None
    transform.respond = lambda request: lies.pop() if lies and transform.jobs else respond(request)
    run(transform.job(tmp_path))
    check_complete(tmp_path, 3)
    assert (len(transform.jobs), lies) == (1, [])
