"""`shardwork.run`, on a Ray of its own and on one that it finds."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pandas
import psutil
import pytest
import ray
import ray.data

import shardwork
from tests.support.harness import changed, cli, echo_job, job_file, numbered, put, rows, wait_for
from tests.support.hosts import process_state
from tests.support.servers import script

pytestmark = pytest.mark.ray


@pytest.fixture
def job(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(40))
    return echo_job(tmp_path)


def test_a_private_ray_off_the_main_thread_listens_on_loopback_only(job, tmp_path):
    options = {"journal": f"{tmp_path}/seen", "gate": f"{tmp_path}/gate"}
    path = job_file(tmp_path, changed(job, backend__options=options, resources__executor="ray"))
    program = f"""
import concurrent.futures, sys, shardwork
summary = concurrent.futures.ThreadPoolExecutor().submit(shardwork.run, {str(path)!r}).result()
assert summary.rows == summary["rows"] == 40 and "ray" not in sys.modules
"""
    # Ray is left to its defaults here, so that it is Shardwork that confines it.
    environment = {k: v for k, v in os.environ.items() if "OSX_CLUSTER" not in k}
    with subprocess.Popen([sys.executable, "-c", program], env=environment) as process:
        try:
            wait_for((tmp_path / "seen").exists)
            family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
            # A member that has just ended gives None.
            seen = [member.as_dict(["net_connections", "cmdline"]) for member in family]
            sockets = [socket for one in seen for socket in one["net_connections"] or ()]
            commands = " ".join(word for one in seen for word in one["cmdline"] or ())
        finally:
            put(tmp_path / "gate", "")
    assert process.returncode == 0
    listening = {s.laddr.ip.removeprefix("::ffff:") for s in sockets if s.status == "LISTEN"}
    assert listening == {"127.0.0.1"}
    assert "UsageStatsHead" not in commands


class TestOnARayThatIsRunning:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def cluster():
        """One core, and two GPUs that exist only in Ray's books."""
        yield ray.init("local", num_cpus=1, num_gpus=2, include_dashboard=False)
        ray.shutdown()

    def test_every_process_has_the_ray_under_test(self):
        """`make test-oldest-ray` names the release that it has put on PYTHONPATH."""
        expected = os.environ.get("SHARDWORK_TEST_RAY", ray.__version__)
        in_worker = ray.get(ray.remote(lambda: ray.__version__).remote())
        command = subprocess.check_output([script("ray"), "--version"], text=True)
        assert (ray.__version__, in_worker, command.split()[-1]) == (expected,) * 3

    def test_each_worker_takes_a_gpu_of_its_own(self, job, tmp_path):
        options = {"folder": f"{tmp_path}/workers", "workers": 2}
        backend = {"class": "tests.support.models:Devices", "options": options}
        shardwork.run(shardwork.Job(**changed(job, backend=backend, resources__unit_rows=5)))
        placed = {(row["visible"], row["pid"]) for row in rows(tmp_path / "out").values()}
        assert sorted(gpu for gpu, _ in placed) == ["0", "1"]
        assert ray.is_initialized()

    def test_one_core_is_enough_and_any_reader_reads_the_output(self, job, tmp_path):
        with ThreadPoolExecutor() as thread:
            thread.submit(shardwork.run, changed(job, resources__gpus_per_worker=0)).result()
        out = tmp_path / "out"
        assert len(pandas.read_parquet(out)) == 40
        assert duckdb.sql(f"select count(*) from '{out}/**/*.parquet'").fetchall() == [(40,)]
        assert ray.data.read_parquet(str(out)).count() == 40

    def test_a_dataset_goes_in_and_comes_out(self, job):
        job = changed(job, input={"id": "id", "on_change": "by_id"})
        for count, blocks, new in ((20, 3, 20), (20, 2, 0), (25, 4, 5)):
            dataset = ray.data.range(count, override_num_blocks=blocks)
            assert shardwork.run(job, input=dataset).processed == new
        ids = shardwork.Output(job["output"]).to_ray(["id"]).take_all()
        assert sorted(int(row["id"]) for row in ids) == list(range(25))
        with pytest.raises(shardwork.JobError, match=r"needs input\.id"):
            shardwork.run(changed(job, input={}), input=dataset)

    def test_each_status_has_its_exception_and_the_cluster_is_freed(self, job, tmp_path, capfd):
        before = process_state()
        with pytest.raises(shardwork.JobError, match="0 fit on the cluster"):
            shardwork.run(changed(job, resources__cpus_per_worker=2))
        with pytest.raises(shardwork.Stopped, match="no weights") as stopped:
            shardwork.run(changed(job, backend__class="tests.support.models:FailsToLoad"))
        assert stopped.value.summary.pending == 40
        put(tmp_path / "in/a.jsonl", "broken\n" * 5000)
        with pytest.raises(shardwork.TooManyFailures) as failed:
            shardwork.run(changed(job, resources__unit_rows=100))
        assert failed.value.summary.failed == 100
        wait_for(lambda: ray.available_resources().get("GPU") == 2, 30)
        assert process_state()["loggers"] == before["loggers"]
        # A raylet's own warnings go to every driver.
        chatter = re.findall(r".*(?:INFO|WARNING|Task .* failed).*", "".join(capfd.readouterr()))
        # So does Ray's word on a task that was still on its way when the run stopped its worker.
        chatter = [line for line in chatter if "killed by `ray.kill`" not in line]
        assert not [line for line in chatter if "(raylet)" not in line or "Task" in line]

    def test_the_command_joins_it_by_address(self, job, tmp_path, cluster):
        environment = {**os.environ, "RAY_ADDRESS": cluster.address_info["gcs_address"]}
        result = cli("run", job_file(tmp_path, job), env=environment)
        assert result.returncode == 0, result.stderr
        assert "with 1 GPU each" in result.stderr
        assert "the model has not used its worker's GPU" in result.stderr
        assert ray.get(ray.remote(lambda: "alive").remote()) == "alive"
