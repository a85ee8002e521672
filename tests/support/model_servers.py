"""Servers that others wrote, on loopback."""

import os
import subprocess
from contextlib import contextmanager, suppress
from importlib import metadata

import requests
from packaging.requirements import Requirement

from tests.support.harness import put, wait_for
from tests.support.servers import free_port, require, script, serving


def nginx(folder, upstream, rate, burst):
    """Refuses what is over the rate. `folder`/access.log gets the status of each POST."""
    port = free_port()
    temporary = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    config = f"""
        daemon off; master_process off; pid {folder}/nginx.pid; error_log /dev/null;
        {"user root root;" if os.geteuid() == 0 else ""}
        events {{}}
        http {{
            {" ".join(f"{name}_temp_path {folder}/{name};" for name in temporary)}
            log_format status $status;
            limit_req_zone $server_port zone=all:1m rate={rate}r/s;
            server {{
                listen 127.0.0.1:{port};
                access_log off;
                location /predict {{
                    access_log {folder}/access.log status;
                    limit_req zone=all burst={burst} nodelay;
                    limit_req_status 429;
                    proxy_pass {upstream};
                }}
            }}
        }}
    """
    return serving([require("nginx"), "-e", "stderr", "-c", put(folder / "conf", config)], port)


def transformers_serve():
    port = free_port()
    options = ["--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    environment = {**os.environ, "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    return serving([script("transformers"), "serve", *options], port, env=environment)


def install_only(folder, requirements):
    """Links into `folder` what pip would install for `requirements`, and nothing else."""
    folder.mkdir()
    pending, seen = list(map(Requirement, requirements)), set()
    pending = [one for one in pending if not one.marker or one.marker.evaluate()]
    while pending:
        requirement = pending.pop()
        if (key := (requirement.name, *requirement.extras)) in seen:
            continue
        seen.add(key)
        package = metadata.distribution(requirement.name)
        for name in {line.split(",")[0].split("/")[0] for line in _record(package)} - {".."}:
            with suppress(FileExistsError):
                (folder / name).symlink_to(package.locate_file(name))
        extras = [{"extra": extra} for extra in ("", *requirement.extras)]
        for one in map(Requirement, package.requires or ()):
            if not one.marker or any(map(one.marker.evaluate, extras)):
                pending.append(one)
    return folder


def _record(package):
    # `package.files` would look at each file on disk.
    return package.read_text("RECORD").splitlines()


@contextmanager
def sagemaker_toolkit(folder, models, packages):
    """Serves each `folder`/<model>/code/inference.py as SageMaker's own images do.

    Gives the URL of each model's /invocations.
    """
    require("java")
    program, port = require("multi-model-server"), free_port()
    settings = {
        "inference_address": f"http://127.0.0.1:{port}",
        "management_address": f"http://127.0.0.1:{free_port()}",
        "decode_input_request": "false",
        "default_workers_per_model": 1,
        "default_service_handler": "sagemaker_inference.default_handler_service",
    }
    config = put(folder / "mms.properties", "".join(f"{k}={v}\n" for k, v in settings.items()))
    environment = {
        **os.environ,
        "PATH": f"{program.parent}:{os.environ['PATH']}",
        # A model's worker starts in the model's folder.
        "PYTHONPATH": f"code:{packages}",
        "TEMP": os.environ["TMPDIR"],
    }
    options = ["--start", "--foreground", "--model-store", "/", "--mms-config", config]
    with (
        open(folder / "mms.log", "wb") as log,
        serving(
            [program, *options, "--models", *(f"{name}={folder / name}" for name in models)],
            port,
            env=environment,
            cwd=folder,
            stdout=log,
            stderr=subprocess.STDOUT,
        ) as url,
    ):
        yield {name: f"{url}/invocations?model_name={name}" for name in models}


@contextmanager
def shardwork_serve(command, **environment):
    """`command` starts our own server, on the port in AIP_HTTP_PORT. Gives its URL once ready."""
    port = free_port()
    environment = {**os.environ, "AIP_HTTP_PORT": str(port), **environment}
    with serving(list(map(str, command)), port, env=environment, stderr=None) as url:
        wait_for(lambda: requests.get(f"{url}/ping", timeout=30).ok)
        yield url
