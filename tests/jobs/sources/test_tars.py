"""Tar shards in WebDataset's layout, brace ranges, and lists of URIs."""

import gzip
import json
import tarfile

import pytest
import webdataset

from shardwork import JobError
from shardwork.jobs.commands.report.report import report
from shardwork.jobs.commands.verify.verify import verify
from tests.support.harness import (
    changed,
    echo_job,
    errors,
    jsonl,
    listener_job,
    put,
    rows,
    run,
    tuned,
    wav,
)
from tests.support.tars import header_offset, tar


def speech(count, prefix="k"):
    members = {}
    for n in range(count):
        members |= {f"{prefix}{n}.wav": wav(0.01 * (n % 7 + 1)), f"{prefix}{n}.txt": f"text {n}"}
    return members


def tar_job(base, **settings):
    job = listener_job(base, input__media="wav", input__keep=["txt"], limits__max_failure_rate=1)
    return changed(job, **settings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("walk_bytes", [1 << 20, 2000])
@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_what_webdataset_wrote_has_the_keys_that_it_reads(tmp_path, name, walk_bytes):
    keys = [f"v1.0/{'ü' * (n % 3 * 70)}clip_{n}" for n in range(40)]
    (tmp_path / "in").mkdir()
    with webdataset.TarWriter(path := str(tmp_path / "in" / name)) as writer:
        for n, key in enumerate(keys):
            sample = {"16k.WAV": wav(0.01 * (n + 1)), "json": {"who": {"n": n}}, "cls": n}
            writer.write({"__key__": key, **sample})
    job = tar_job(tmp_path, input__media="16k.wav", input__keep=["json.who.n", "cls"])
    run(changed(job, resources__unit_rows=6), tuned(tar_walk_bytes=walk_bytes))
    found = rows(tmp_path / "out")
    theirs = [sample["__key__"] for sample in webdataset.WebDataset(path, shardshuffle=False)]
    assert sorted(found) == sorted(theirs) == sorted(keys)
    for n, row in enumerate(map(found.get, keys)):
        assert (row["samples"], row["input_json_who_n"], row["input_cls"]) == (
            round(160 * (n + 1)),
            str(n),
            str(n),
        )
    assert len(list((tmp_path / "out").glob("part-*"))) > 3
    assert verify(job["output"]).ok


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_a_class_gets_the_members_as_fields(tmp_path, format):
    key = "d" * 90 + "/" + "e" * 60
    members = {"README": "", f"{key}.TXT": "\ufeffa", "x/._b.txt": "mac", f"{key}.json": "[1]"}
    put(tmp_path / "in/a.TAR", tar(members, format) + tar({"b.bin": b"1"}))
    run(echo_job(tmp_path, input__id=None))
    seen = {id: json.loads(row["seen"]) for id, row in rows(tmp_path / "out").items()}
    assert seen == {
        key: {"__key__": key, "txt": "a", "json": [1]},
        "b": {"__key__": "b", "bin": "b'1'"},
    }


@pytest.mark.parametrize("member", ["k3.wav", "k3.txt"])
@pytest.mark.parametrize("damage", [slice(150, 152), slice(0, 512)])
def test_a_damaged_header_costs_one_row(tmp_path, member, damage):
    data = bytearray(tar(speech(8)))
    at = header_offset(data, member)
    data[at + damage.start : at + damage.stop] = b"\xff" * (damage.stop - damage.start)
    put(tmp_path / "in/a.tar", data)
    assert run(tar_job(tmp_path)).rows == 8
    assert errors(tmp_path / "out") == {"k3": "corrupt"}
    assert verify(str(tmp_path / "out")).ok


def test_a_bad_member_costs_one_row_and_retry_and_report_reach_it(tmp_path):
    members = speech(6) | {"k1.wav": b"noise", "k2.txt": b"\xff"}
    del members["k3.wav"]
    put(tmp_path / "in/a.tar", data := tar([*members.items(), ("k5.txt", "again")]))
    job = tar_job(tmp_path, limits__max_audio_seconds=0.045)
    run(job)
    invalid = dict.fromkeys(["k2", "k3", "k5"], "invalid_record")
    assert errors(tmp_path / "out") == {"k1": "corrupt", "k4": "too_large", **invalid}
    assert rows(tmp_path / "out")["k4"]["source"].endswith(f"#{header_offset(data, 'k4.wav')}")
    longer = changed(job, limits__max_audio_seconds=1)
    assert run(longer, retry=True, causes=["too_large"]).processed == 1
    assert rows(tmp_path / "out")["k4"]["samples"] == 800
    report(job["output"])
    page = (tmp_path / "out/_shardwork/report.html").read_text()
    assert "data:audio/mpeg" in page


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("past", "failed"), [(0, None), (100, None), (700, "k5")])
def test_a_tar_that_is_cut_keeps_its_whole_rows(tmp_path, compress, past, failed):
    data = tar(speech(8))
    name = "in/a.tar" if compress is bytes else "in/a.tgz"
    put(tmp_path / name, compress(data[: header_offset(data, "k5.wav") + past]))
    run(tar_job(tmp_path, resources__unit_rows=3))
    found = rows(tmp_path / "out")
    (last,) = [row for row in found.values() if row["error"]]
    assert found.keys() - {last["id"]} == {f"k{n}" for n in range(5)}
    assert last["id"] == (failed or last["id"])
    assert ("from k5 on" if failed else "after k4") in last["error_message"]
    assert verify(str(tmp_path / "out")).ok


@pytest.mark.parametrize("until", [None, "k9.wav"])
def test_zeros_in_place_of_members_are_a_failure(tmp_path, until):
    data = bytearray(tar(speech(12)))
    start, end = (
        header_offset(data, "k2.wav") + 700,
        header_offset(data, until) if until else len(data),
    )
    data[start:end] = bytes(end - start)
    put(tmp_path / "in/a.tar", data)
    put(tmp_path / "in/empty.tar", b"")
    assert run(tar_job(tmp_path)).succeeded == (5 if until else 2)
    assert errors(tmp_path / "out") == {"k2": "corrupt", "empty.tar#0": "corrupt"}


def test_a_file_that_is_no_tar_is_one_failed_row(tmp_path):
    put(tmp_path / "in/a.tar", tar(speech(1)))
    put(tmp_path / "in/b.tar", "<html>Not found</html>" * 100)
    run(tar_job(tmp_path))
    assert errors(tmp_path / "out") == {"b.tar#0": "corrupt"}


def test_brace_ranges_in_a_bucket(tmp_path, s3):
    for n in range(12):
        s3.put(f"in/s-{n:03}.tar", tar(speech(2, f"{n}-")))
    job = tar_job(tmp_path, input__uri=f"{s3.uri}/in/s-{{008..011}}.tar")
    run(job)
    assert {id.partition("-")[0] for id in rows(tmp_path / "out")} == {"8", "9", "10", "11"}
    with pytest.raises(JobError, match=r"s-012\.tar does not exist"):
        run(changed(job, input__uri=f"{s3.uri}/in/s-{{008..012}}.tar"))
    with pytest.raises(JobError, match="over 100,000 names"):
        run(changed(job, input__uri=f"{s3.uri}/in/s-{{0..99999999999}}.tar"))


def test_a_folder_with_braces_in_its_name_is_itself(tmp_path):
    put(tmp_path / "{a,b}/1.wav", wav())
    assert run(listener_job(tmp_path, input=f"{tmp_path}/{{a,b}}/*.wav")).succeeded == 1


def test_tars_are_read_only_where_a_folder_has_no_other_records(tmp_path):
    put(tmp_path / "in/a.tar", tar({"k.txt": "a"}))
    put(tmp_path / "in/sizes.json", '{"a.tar": 1}')
    job = echo_job(tmp_path, input__id=None)
    assert run(job).passed_over == {"other_kind": 1}
    assert list(rows(tmp_path / "out")) == ["k"]
    put(tmp_path / "in/m.jsonl", jsonl([{}]))
    with pytest.raises(JobError, match=r"end input\.uri with \*\.tar"):
        run(job)
    assert run(job, overwrite=True).passed_over == {"other_kind": 2}
    assert list(rows(tmp_path / "out")) == ["m.jsonl#0"]


def test_a_list_of_uris_is_its_files(tmp_path):
    for name in ("in/a.wav", "in/unlisted.wav", "in/later.wav", "far/b.wav"):
        put(tmp_path / name, wav())
    lines = f"\ufeffa.wav\r\n\r\n{tmp_path}/far/b.wav\r\ngone.wav\r\n./a.wav\r\n"
    path = put(tmp_path / "in/LIST.TXT", lines)
    job = listener_job(tmp_path, input=str(path), limits__max_failure_rate=1)
    assert run(job).rows == 3
    assert errors(tmp_path / "out") == {"gone.wav": "missing"}
    put(path, lines + "later.wav")
    assert run(job).processed == 1
    put(tmp_path / "in/gone.wav", wav())
    assert run(job, retry=True).failed == 0
    assert verify(job["output"]).ok
    put(path, "a.wav".encode("utf-16"))
    with pytest.raises(JobError, match="not UTF-8"):
        run(job)
