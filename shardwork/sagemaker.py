"""The handlers for SageMaker's PyTorch image, which a rendered `inference.py` imports."""

import os

from sagemaker_inference.errors import GenericInferenceToolkitError

from shardwork.inference.serving.requests import Refusal, ServerReply, reply
from shardwork.inference.serving.service import Service
from shardwork.jobs.config.load import read_job
from shardwork.jobs.deploy.serve import load_service

__all__ = ["input_fn", "load_model", "output_fn", "predict_fn"]


def load_model(model_dir: str, code_dir: str) -> Service:
    """Load the model of the job.yaml in `code_dir`. The rendered `model_fn` calls this."""
    job = read_job(os.path.join(code_dir, "job.yaml"), for_serving=True)
    paths = {
        name: os.path.join(model_dir, path)
        for name, path in job.backend.paths().items()
        if "://" not in path
    }
    steps = [
        step.with_model(os.path.join(model_dir, step.model_path)) if step.model_path else step
        for step in job.steps
    ]
    os.chdir(code_dir)
    backend = job.backend.model_copy(update=paths)
    return load_service(job.model_copy(update={"backend": backend, "steps": steps}))


def input_fn(body: str | bytearray, content_type: str | None) -> tuple[bytes, str]:
    """Return a request's body as bytes, with its content type."""
    # The toolkit has decoded application/json, and hands anything else over as a bytearray.
    return body.encode() if isinstance(body, str) else bytes(body), content_type or ""


def predict_fn(request: tuple[bytes, str], service: Service) -> ServerReply:
    """Parse a request and answer its rows."""
    try:
        parsed = service.dialect.parse(*request)
    except Refusal as refusal:
        raise GenericInferenceToolkitError(refusal.status, str(refusal)) from None
    in_batch_job = os.environ.get("SAGEMAKER_BATCH", "").lower() == "true"
    return reply(parsed, service.answer(parsed), in_batch_job)


def output_fn(prediction: ServerReply, accept: str) -> tuple[bytes, str]:
    """Return a reply's body and content type, or raise its error status."""
    if prediction.status != 200:
        raise GenericInferenceToolkitError(prediction.status, prediction.body.decode())
    return prediction.body, prediction.content_type
