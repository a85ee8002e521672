"""Which releases of Ray a cluster may run, and which one an image holds."""

import re

from shardwork.connectors.errors import SetupError

OLDEST_RAY = "2.53.0"
"""The lower bound in pyproject.toml, which a cluster that is sent the code does not read."""

_RELEASE = r"(\d+)\.(\d+)(?:\.(\d+))?"
# Ray's own images, or a tag that says "ray". In `app:2.1.0` the version is the application's.
_IN_IMAGE = re.compile(
    r"(?:^ray(?:-ml|-llm)?:|:(?:.*[-_.])?ray[-_]?)(\d+\.\d+(?:\.\d+)?)(?![\da-z])"
)


def is_too_old(version: str) -> bool:
    """Whether this is a release before `OLDEST_RAY`. Text that names no release is not."""
    release = _release(version)
    return bool(release) and release < _release(OLDEST_RAY)


def version_to_render(given: str | None, image: str | None, installed: str) -> str:
    """Choose a manifest's Ray: `--ray-version`, or the image's tag, or the one installed here."""
    in_image = _IN_IMAGE.search((image or "").partition("@")[0].rpartition("/")[2])
    if given is not None:
        version, source = given, "--ray-version"
        if not re.fullmatch(_RELEASE, given):
            raise SetupError(f"--ray-version takes a release of Ray, such as {OLDEST_RAY}.")
    elif in_image:
        version, source = in_image[1], "--image"
    else:
        return installed
    if is_too_old(version):
        raise SetupError(
            f"{source} names Ray {version}, and Shardwork needs {OLDEST_RAY} or later. "
            "Build the image on a later Ray, and name that."
        )
    return ".".join(map(str, _release(version)))


def _release(version: str) -> tuple[int, ...]:
    match = re.match(_RELEASE, version)
    return tuple(map(int, match.groups("0"))) if match else ()
