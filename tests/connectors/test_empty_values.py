"""A CSV or TSV row whose values are empty is a row, and stored plans keep their row numbers."""

import json

import pandas
import pytest

from shardwork.connectors.formats.registry import FORMATS
from shardwork.jobs.commands.verify.verify import verify
from tests.support.harness import echo_job, errors, put, rows, run

VALUES = ["a", "", "b", "", "", "c", "d", ""]


def texts(base):
    return {id: json.loads(row["seen"])["text"] for id, row in rows(base / "out").items()}


def numbered_texts(name, values):
    return {f"{name}#{number}": value for number, value in enumerate(values)}


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.csv.gz"])
@pytest.mark.parametrize("unit_rows", [1, 3])
def test_each_empty_value_that_pandas_writes_is_a_row(tmp_path, name, unit_rows):
    (tmp_path / "in").mkdir()
    separator = "\t" if "tsv" in name else ","
    pandas.DataFrame({"text": VALUES}).to_csv(tmp_path / "in" / name, sep=separator, index=False)
    run(echo_job(tmp_path, input__id=None, resources__unit_rows=unit_rows))
    assert texts(tmp_path) == numbered_texts(name, VALUES)
    assert verify(f"{tmp_path}/out").ok


def test_blank_lines_and_a_spreadsheets_padding_are_not_rows(tmp_path):
    put(tmp_path / "in/a.csv", '"",""\ntext,n\n\n"",""\n,\n \n" ",\nb,1\n,\n')
    run(echo_job(tmp_path, input__id=None))
    assert texts(tmp_path) == numbered_texts("a.csv", ["", " ", "b"])


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_a_file_that_the_release_planned_keeps_its_row_numbers(tmp_path, monkeypatch, kind):
    data = pandas.DataFrame({"text": VALUES}).to_csv(index=False)
    put(tmp_path / f"in/old.{kind}", data)
    job = echo_job(tmp_path, input__id=None, resources__unit_rows=2)

    def splits_of_the_release(stores, file, max_rows, max_bytes):
        first = file._replace(format=kind, rows=2, end=data.index("c"))
        yield from (first, first.rest._replace(rows=2))

    with monkeypatch.context() as release:
        release.setattr(FORMATS[f"{kind}3"], "split", splits_of_the_release)
        run(job, limit=1)
    put(tmp_path / f"in/new.{kind}", data)
    run(job)
    expected = numbered_texts(f"old.{kind}", "abcd") | numbered_texts(f"new.{kind}", VALUES)
    assert texts(tmp_path) == expected
    assert verify(f"{tmp_path}/out").ok


def test_no_column_is_lost_under_a_title_row(tmp_path):
    put(tmp_path / "in/title.csv", "Report,,\nid,text,n\na,b,c\n")
    put(tmp_path / "in/index.csv", ",text,\n0,a,\n")
    summary = run(echo_job(tmp_path, input__id=None, limits__max_failure_rate=1))
    assert errors(tmp_path / "out").keys() == {"title.csv#0", "title.csv#1"}
    assert "input.skip_rows" in summary.examples["invalid_record"]
