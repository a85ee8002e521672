"""Starting a private Ray, and losing it."""

import subprocess
import sys

import psutil
import pytest

import shardwork
from tests.support.harness import (
    changed,
    echo_job,
    ended,
    is_alive,
    job_file,
    numbered,
    put,
    rows,
    run,
    started,
    wait_for,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    """It takes its time, until the file `pause` is deleted."""
    put(tmp_path / "in/a.jsonl", numbered(400))
    options = {"seconds": 0.5, "pause": str(put(tmp_path / "pause", ""))}
    resources = {"executor": "ray", "unit_rows": 5, "workers": 1}
    return echo_job(tmp_path, backend__options=options, resources=resources)


def family_at_work(process, tmp_path):
    wait_for(lambda: any((tmp_path / "out").glob("part-*")))
    return psutil.Process(process.pid).children(recursive=True)


@pytest.mark.ray
@pytest.mark.parametrize("victim", ["raylet", "gcs_server", "the process connected to it"])
def test_a_ray_that_dies_stops_the_run_with_a_message_and_a_summary(job, tmp_path, victim):
    with started("run", job_file(tmp_path, job)) as driver:
        family = family_at_work(driver, tmp_path)
        by_name = {process.name(): process for process in family if is_alive(process)}
        (by_name.get(victim) or by_name["raylet"].parent()).kill()
        summary = ended(driver, 1)
    assert f"{victim} was killed" in summary["error"]
    assert 0 < summary["rows"] == len(rows(tmp_path / "out")) == 400 - summary["pending"]
    wait_for(lambda: not any(map(is_alive, family)), 60)
    (tmp_path / "pause").unlink()
    assert (run(job).succeeded, len(rows(tmp_path / "out"))) == (400, 400)


@pytest.mark.ray
def test_a_program_outlives_its_ray_whose_workers_import_from_its_folder(job, tmp_path):
    put(
        tmp_path / "scripts/mine.py", "from tests.support.models import Echo\nclass Mine(Echo): ..."
    )
    program = f"""
import shardwork
try:
    shardwork.run({changed(job, backend__class="mine:Mine")!r})
except shardwork.Stopped as stopped:
    print(stopped)
"""
    command = [sys.executable, put(tmp_path / "scripts/main.py", program)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        try:
            next(p for p in family_at_work(host, tmp_path) if p.name() == "raylet").kill()
            printed, _ = host.communicate(timeout=60)
        finally:
            host.kill()
    assert (host.returncode, "its raylet was killed" in printed) == (0, True)


@pytest.mark.ray
def test_a_private_ray_ends_with_a_driver_that_is_killed(job, tmp_path):
    with started("run", job_file(tmp_path, job)) as driver:
        family = family_at_work(driver, tmp_path)
        driver.kill()
        wait_for(lambda: not any(map(is_alive, family)), 60)


def test_ray_is_not_started_where_it_cannot_write(job, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "pause/ray"))
    with pytest.raises(shardwork.Stopped, match=r"Cannot write temporary files in .* RAY_TMPDIR"):
        shardwork.run(job)


def test_a_ray_without_the_private_names_starts_with_a_warning():
    program = """
import ray
from ray._private import node, ray_constants
from shardwork.jobs.executors.ray.private_ray import start_private_ray
ray.init = lambda address, **options: print(address)
del ray_constants.ENABLE_RAY_CLUSTER, node.Node
print(start_private_ray())
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "local\n{}\n"
    assert "every network interface" in result.stderr
    assert "metadata addresses" in result.stderr
