"""The `wer` step, and the report on it."""

import pytest

from shardwork.jobs.commands.report.report import report
from tests.support.harness import changed, jsonl, listener_job, put, rows, run, wav

PAIRS = [
    ("Twenty colours, Mr. Smith!", "20 colors mister smith"),
    ("a b c d", "A, b; x."),
    ("", "two words"),
    ("", ""),
    (None, "anything"),
]


@pytest.mark.parametrize(
    ("normalizer", "rates"),
    [
        ({}, [0.75, 0.5, 2, 0, None]),
        ({"normalizer": "english"}, [0, 0.5, 2, 0, None]),
        ({"normalizer": "none"}, [1, 1, 2, 0, None]),
    ],
)
def test_each_row_has_its_rate_and_the_report_its_differences(tmp_path, normalizer, rates):
    records = [{"id": n, "audio": f"{n}.wav", "text": text} for n, (text, _) in enumerate(PAIRS)]
    put(tmp_path / "in/m.jsonl", jsonl(records))
    for number in range(len(PAIRS)):
        put(tmp_path / f"in/{number}.wav", wav((number + 1) / 10))
    lines = [said for _, said in PAIRS]
    job = listener_job(
        tmp_path,
        input={"uri": f"{tmp_path}/in/m.jsonl", "media": "audio", "id": "id", "keep": "text"},
        backend={"class": "tests.support.models:Parrot", "options": {"lines": lines}},
    )
    run(changed(job, steps=[{"type": "wer", "reference": "text", **normalizer}]))
    assert [rows(tmp_path / "out")[str(n)]["wer"] for n in range(len(PAIRS))] == rates
    result = report(job["output"], media=False)
    assert result["accuracy"]["value"] == (4 * rates[0] + 4 * rates[1] + 2) / 8
    assert "wer" in result["distributions"]
    assert "<ins>" in (tmp_path / "out/_shardwork/report.html").read_text()
