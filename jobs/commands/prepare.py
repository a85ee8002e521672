"""`prepare`: the job that validates a corpus once and packs it into large parts."""

from collections.abc import Sequence

from shardwork.connectors import uris
from shardwork.jobs.config.job import Job
from shardwork.jobs.config.load import build_job, expand, overridden, read_settings, with_setting


def preparation(location: str, destination: str, overrides: Sequence[str]) -> Job:
    """A job's task, input, limits and storage. Its resources were sized for the model."""
    given = read_settings(location)
    kept = {key: given[key] for key in ("task", "input", "limits", "storage") if key in given}
    settings = {**expand(kept, location), "resources": {"gpus_per_worker": 0}}
    settings = with_setting(overridden(settings, overrides, expanded=True), "limits.max_cost", None)
    own = {
        "output": destination,
        "backend": {"type": "prepare"},
        "clean": [],
        "steps": [],
        "drop": [],
    }
    return build_job(settings | own, name=uris.redact(location))
