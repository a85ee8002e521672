"""An environment in which Ray and the cloud SDKs stay on this machine. Benchmarks use it too."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DATA = Path(os.environ.get("SHARDWORK_TEST_DATA", ROOT.parent / "shared" / "data"))

# Nothing listens here, so a client that no test has pointed at a server fails at once.
_NOWHERE = "http://127.0.0.1:9"


def confine(home: Path) -> None:
    """Change this process's environment, with `home` as its HOME. Call it before importing Ray."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", str(cache / "huggingface"))
    for name in list(os.environ):
        ours = name.startswith(("AWS_", "GOOGLE_", "RAY_")) and name != "AWS_CA_BUNDLE"
        if ours or name in ("PYTHONDONTWRITEBYTECODE", "XDG_CACHE_HOME"):
            del os.environ[name]
    os.environ.update(
        HOME=str(home),
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=_NOWHERE,
        STORAGE_EMULATOR_HOST=_NOWHERE,
        NO_GCE_CHECK="true",
        DO_NOT_TRACK="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        ORT_DISABLE_TELEMETRY="1",
        SE_AVOID_STATS="true",
        SE_OFFLINE="true",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
    # Without this file, Ray's dashboard probes the clouds' metadata addresses at every start.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
