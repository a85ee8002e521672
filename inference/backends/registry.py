"""The list of backends, by `backend.type`."""

from shardwork.inference.backends.base import BackendSettings
from shardwork.inference.backends.http import HttpSettings
from shardwork.inference.backends.openai import OpenAISettings
from shardwork.inference.backends.prepare import PrepareSettings
from shardwork.inference.backends.python import PythonSettings
from shardwork.inference.backends.sagemaker import SageMakerSettings
from shardwork.inference.backends.sagemaker_batch import SageMakerBatchSettings
from shardwork.inference.backends.torch import TorchSettings
from shardwork.inference.backends.vertex import VertexSettings
from shardwork.inference.backends.vertex_batch import VertexBatchSettings

_SETTINGS: list[type[BackendSettings]] = [
    TorchSettings,
    PythonSettings,
    SageMakerSettings,
    VertexSettings,
    OpenAISettings,
    HttpSettings,
    SageMakerBatchSettings,
    VertexBatchSettings,
    PrepareSettings,
]

BACKENDS = {settings.model_fields["type"].default: settings for settings in _SETTINGS}
