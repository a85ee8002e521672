"""Fixtures. The environment is confined here, before any test imports Ray or a cloud SDK."""

import os
import shutil
import sys
import tempfile
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import servers
from tests.support.loopback import DATA, ROOT, confine

# Each pytest-xdist process has its own HOME and TMPDIR, beside those of its parent.
_SYSTEM_TMP = os.environ.setdefault("SHARDWORK_TEST_TMP", tempfile.gettempdir())
HOME = Path(tempfile.mkdtemp(prefix="sw-", dir=_SYSTEM_TMP))
confine(HOME)
(HOME / "tmp").mkdir()
# Ray's sockets and Shardwork's logs go here. A socket's path must be short.
os.environ["TMPDIR"] = str(HOME / "tmp")
# Two test processes share the cores. Each takes one thread, and Ray's workers, which would run at
# a low priority, are not starved by the other process.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# A Ray job finds `python` by its name.
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
os.environ["PATH"] += f":{ROOT}/.tools/bin:{ROOT}/.tools/toolkit/bin"

# It turns the fast S3 reader off if obstore was loaded before it, as a test of Ray Data may do.
import shardwork.connectors.stores.s3_shortcuts  # noqa: E402, F401
from tests.support import batch_services, endpoints  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Give one process all the tests marked `ray`, since two Rays would starve each other."""
    if not config.pluginmanager.hasplugin("xdist"):
        return
    for item in items:
        if item.get_closest_marker("ray"):
            item.add_marker(pytest.mark.xdist_group("ray"))


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.fixture(autouse=True)
def in_checkout(monkeypatch):
    """The classes in tests/support/models.py are found from the current directory."""
    monkeypatch.chdir(ROOT)


@pytest.fixture(autouse=True)
def one_thread():
    """A server that a test loads takes every core, and its threads would starve later tests."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@pytest.fixture(params=["local", pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.slow])])
def executor(request):
    """A value of `resources.executor`."""
    return request.param


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        reason = f"the corpora are not in {DATA}; see docs/development.md"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return DATA


@pytest.fixture(scope="session")
def moto_server():
    with servers.moto() as url:
        yield url


@pytest.fixture(scope="session")
def gcs_server():
    with servers.gcs() as url:
        yield url


@pytest.fixture
def s3(moto_server, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_server)
    return servers.S3Bucket(uuid.uuid4().hex)


@pytest.fixture
def gcs(gcs_server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs_server)
    return servers.GcsBucket(uuid.uuid4().hex)


@pytest.fixture
def seaweedfs(tmp_path, monkeypatch):
    servers.require("weed")
    with servers.seaweedfs(tmp_path) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield servers.S3Bucket("corpus")


@pytest.fixture
def local(tmp_path):
    return servers.Folder(tmp_path, "file")


@pytest.fixture
def fsspec(tmp_path):
    return servers.Folder(tmp_path, "local")


@pytest.fixture(params=["local", "s3", "gcs", "fsspec"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(s3, moto_server, monkeypatch):
    """Stands between Shardwork and the `s3` bucket, and fails requests on demand."""
    with servers.FaultyProxy(moto_server) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


@pytest.fixture
def http():
    with endpoints.Endpoint() as server:
        yield server


@pytest.fixture
def sagemaker():
    with endpoints.SageMaker() as server:
        yield server


@pytest.fixture
def vertex():
    with endpoints.Vertex() as server:
        yield server


@pytest.fixture
def transform(s3):
    with batch_services.Transform(s3) as service:
        yield service


@pytest.fixture
def prediction(gcs):
    with batch_services.Prediction(gcs) as service:
        yield service
