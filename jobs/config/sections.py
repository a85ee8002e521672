"""The sections of a job that change no result: `resources`, `limits` and `container`."""

from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from shardwork.inference.settings import ServingLimits, Settings
from shardwork.jobs.config.input import Location


class Resources(Settings):
    """The `resources` section: where workers run, how many there are, and what each gets."""

    executor: Literal["auto", "local", "ray"] = Field(
        "auto",
        description="`local` is worker processes on this machine's CPUs. `auto` is `ray` if a Ray "
        "is there or the job gets a GPU, and otherwise `local`.",
    )
    workers: PositiveInt | tuple[PositiveInt, PositiveInt] | None = Field(
        None,
        description="Copies of the model: a number, or `[min, max]`. Default: as many as the "
        "cluster holds.",
    )
    gpus_per_worker: NonNegativeFloat | None = Field(
        None,
        description="Default: 1 if there are GPUs. With 0.5, two workers share a GPU and its "
        "memory.",
    )
    cpus_per_worker: NonNegativeFloat | None = Field(
        None, description="Cores for each worker, and its number of torch threads."
    )
    unit_rows: PositiveInt | None = Field(
        None,
        description="Rows in a unit, for files not yet planned. Default: by task, backend, device "
        "and corpus size.",
    )

    @field_validator("workers")
    @classmethod
    def _in_order(cls, value: Any) -> Any:
        if isinstance(value, tuple) and value[0] > value[1]:
            raise ValueError("in [min, max], min cannot be above max")
        return value

    @field_validator("gpus_per_worker", "cpus_per_worker")
    @classmethod
    def _schedulable(cls, value: float | None) -> float | None:
        if value and (value < 0.001 or (value > 1 and value % 1)):
            raise ValueError("use a fraction from 0.001 to 1, or a whole number")
        return value


class Limits(ServingLimits):
    """The `limits` section: when a row fails, and when a run stops."""

    max_failure_rate: float = Field(
        0.1,
        ge=0,
        le=1,
        description="The share of failed rows above which a run exits 3. 1 also turns off "
        "fail-fast.",
    )
    outage_timeout: PositiveFloat = Field(
        600, description="Seconds to wait for a failing store or endpoint before stopping."
    )
    cluster_timeout: NonNegativeFloat = Field(
        1800,
        description="Seconds to wait for capacity for the minimum number of workers.",
    )
    max_requests: PositiveInt | None = Field(
        None, description="Maximum requests that one run sends to an endpoint, retries included."
    )
    max_cost: PositiveFloat | None = Field(
        None,
        description="The most that all runs on the output may spend, at `backend.price`. A run "
        "that reaches it exits 1.",
    )

    @property
    def fail_fast(self) -> bool:
        """Whether a run whose first rows all fail stops, and leaves them pending."""
        return self.max_failure_rate < 1


class Container(Settings):
    """The `container` section, for `render container`."""

    server: Literal["shardwork", "sagemaker"] = Field(
        "shardwork", description="Shardwork's server, or handlers for SageMaker's PyTorch image."
    )
    base_image: str | None = Field(
        None,
        pattern=r"^[\w][\w./:@-]*$",
        description="Needs Python 3.11 or later, with pip; torch brings its own CUDA. Default: "
        "`python:<this version>-slim`.",
    )
    requirements: list[Annotated[str, Field(pattern=r"^[^\r\n]+$")]] = Field(
        [], description="More lines for requirements.txt, beyond what your modules import."
    )
    include: list[Location] = Field(
        [],
        description="More files or folders to copy in, such as weights, or modules imported late.",
    )
