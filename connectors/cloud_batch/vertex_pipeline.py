"""The compiler of a Vertex pipeline that runs one batch prediction. It needs no network."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from shardwork.connectors.cloud_batch.vertex_spec import LABEL, PredictionSpec, VertexPlacement
from shardwork.connectors.errors import SetupError, needs_extra

with needs_extra("pipelines", "A Vertex pipeline"), warnings.catch_warnings(action="ignore"):
    from google_cloud_pipeline_components.v1.batch_predict_job import ModelBatchPredictOp
    from google_cloud_pipeline_components.v1.model import ModelGetOp
    from kfp import compiler, dsl


def parameter_values(prediction: PredictionSpec) -> dict[str, Any]:
    """The pipeline's two parameters: its sources and its destination.

    The component pastes both into JSON unescaped, so the sources must be a list.
    """
    if any(mark in prediction.output for mark in '"\\'):
        raise SetupError("backend.staging: a pipeline cannot take a quotation mark or backslash.")
    sources = (
        [prediction.sources] if isinstance(prediction.sources, str) else list(prediction.sources)
    )
    return {"gcs_source_uris": sources, "gcs_destination_output_uri_prefix": prediction.output}


def compile_pipeline(place: VertexPlacement, prediction: PredictionSpec) -> dict[str, Any]:
    """Compile the pipeline, and return its specification."""
    sources, destination = parameter_values(prediction).values()
    if dropped := next(_dropped_by_the_launcher(place.parameters, "backend.request.params"), None):
        raise SetupError(
            f"{dropped} would not reach the model: Google's pipeline component drops a parameter "
            "that is 0, false, null or empty. Leave it out, or run with backend.via: job."
        )

    def pipeline(
        gcs_source_uris: list[str] = sources, gcs_destination_output_uri_prefix: str = destination
    ) -> None:
        # Each step would otherwise look in us-central1.
        where = {"project": place.project, "location": place.location}
        model = ModelGetOp(model_name=place.model, **where).set_caching_options(False)
        ModelBatchPredictOp(
            job_display_name=prediction.name,
            labels={LABEL: prediction.name},
            model=model.outputs["model"],
            model_parameters=place.parameters,
            gcs_source_uris=gcs_source_uris,
            instances_format=prediction.format,
            key_field=prediction.key_field,
            gcs_destination_output_uri_prefix=gcs_destination_output_uri_prefix,
            machine_type=place.machine_type,
            accelerator_type=place.accelerator_type or "",
            accelerator_count=place.accelerator_count,
            starting_replica_count=place.replicas,
            max_replica_count=place.replicas,
            service_account=place.service_account or "",
            manual_batch_tuning_parameters_batch_size=prediction.batch_size,
            **where,
        ).set_caching_options(False)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "pipeline.yaml")
        try:
            compiler.Compiler().compile(dsl.pipeline(pipeline, name="shardwork-predict"), str(path))
        except ValueError as error:
            raise SetupError(f"A pipeline cannot take these request.params: {error}") from error
        return dict(yaml.safe_load(path.read_bytes()))


def _dropped_by_the_launcher(value: Any, path: str) -> Iterator[str]:
    """The paths of what the component's launcher takes for unset. A list keeps 0, false and ""."""
    if isinstance(value, dict):
        inner = {f"{path}.{key}": one for key, one in value.items()}
    elif isinstance(value, list):
        inner = {
            f"{path}[{index}]": one
            for index, one in enumerate(value)
            if not isinstance(one, int | float | str)
        }
    else:
        return
    for name, one in inner.items():
        yield from _dropped_by_the_launcher(one, name) if one else [name]
