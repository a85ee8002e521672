"""The description of a Vertex AI batch prediction, for a job of its own or for a pipeline."""

from collections.abc import Sequence
from typing import Any, NamedTuple

LABEL = "shardwork-job"
"""The label by which a submitted job is found again."""


class VertexPlacement(NamedTuple):
    """The project, model and machines that all the jobs of one run share."""

    project: str
    location: str
    model: str
    """The id, optionally with @version."""
    machine_type: str
    replicas: int
    accelerator_type: str | None
    accelerator_count: int
    service_account: str | None
    parameters: dict[str, Any]

    @property
    def parent(self) -> str:
        """The resource name below which jobs and models lie."""
        return f"projects/{self.project}/locations/{self.location}"


class PredictionSpec(NamedTuple):
    """The name, input and output of one job."""

    name: str
    sources: Sequence[str]
    output: str
    batch_size: int
    format: str = "jsonl"
    key_field: str = ""
