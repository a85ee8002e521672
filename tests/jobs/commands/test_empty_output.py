"""An input with no rows gives an output that every command reads."""

import json

import pytest

from tests.support.harness import echo_job, invoke, put, run


@pytest.mark.parametrize(("name", "data"), [("a.jsonl", b"\n\n"), ("a.csv", b"id,text\n")])
def test_every_command_reads_an_output_with_no_rows(tmp_path, name, data):
    put(tmp_path / "in" / name, data)
    assert run(echo_job(tmp_path)).complete
    output = tmp_path / "out"

    def result(*arguments):
        done = invoke(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert result("verify", output)["ok"]
    assert result("report", output)["rows"] == 0
    assert "has no rows" in invoke("compare", output, output).stderr
    assert result("export", output, tmp_path / "rows.jsonl")["rows"] == 0
