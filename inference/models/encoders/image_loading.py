"""Validation and loading of encoders for images."""

from abc import abstractmethod
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwork.connectors.errors import RowError, SetupError
from shardwork.inference.models.encoders.inputs import (
    EncoderInput,
    ImageResizer,
    processed,
)
from shardwork.inference.models.encoders.loading import EncoderLoader, once_per_process
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.source import ModelSource
from shardwork.inference.rows import Preprocessor
from shardwork.inference.settings import MediaLimits

if TYPE_CHECKING:
    from shardwork.inference.models.encoders.heads import Head
    from shardwork.inference.models.encoders.network import EncoderNetwork
    from shardwork.inference.models.files import ModelFiles


class _ImageLoader(EncoderLoader):
    """What the loaders for images share."""

    batch_sizes = (8, 64)

    def preprocessor(self, source: ModelSource, limits: MediaLimits) -> Preprocessor:
        processor = partial(once_per_process, _image_processor, source)
        processor()
        return ImageResizer(processor, limits)

    def _check_files(self, files: "ModelFiles", config: dict[str, Any]) -> None:
        if not (files.file("preprocessor_config.json") or files.file("processor_config.json")):
            raise SetupError(
                "backend.model: the model has no preprocessor_config.json, so it cannot read "
                "images. For text, set input.text (--text FIELD)."
            )

    def _encoder(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        model: Any,
        batch_size: int,
    ) -> tuple["EncoderNetwork", list[EncoderInput]]:
        from shardwork.inference.models.encoders.network import EncoderNetwork

        try:
            grey = processed(_image_processor(settings, files), np.full((48, 64, 3), 128, np.uint8))
        except RowError as error:
            raise SetupError(f"backend.model: its image processor does not work. {error}") from None
        forward = getattr(model, "get_image_features", model)
        return EncoderNetwork(forward, self._head(settings, model), model, batch_size), [
            EncoderInput(grey)
        ]

    @abstractmethod
    def _head(self, settings: ModelSettings, model: Any) -> "Head": ...


class ImageEmbedding(_ImageLoader):
    """Loads a model for `embed` on images."""

    def _check_files(self, files: "ModelFiles", config: dict[str, Any]) -> None:
        super()._check_files(files, config)
        if files.file("modules.json"):
            raise SetupError(
                "backend.model: a sentence-transformers model is followed only for text. The "
                "python backend can run any model."
            )

    def _auto_class(self, config: dict[str, Any]) -> Any:
        from transformers import AutoModel

        return AutoModel

    def _head(self, settings: ModelSettings, model: Any) -> "Head":
        from shardwork.inference.models.encoders.heads import PooledOutput

        return PooledOutput()


class ImageLabelling(_ImageLoader):
    """Loads a model for `classify` on images."""

    head_class = "ForImageClassification"

    def _auto_class(self, config: dict[str, Any]) -> Any:
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification

    def _head(self, settings: ModelSettings, model: Any) -> "Head":
        from shardwork.inference.models.encoders.heads import TopLabels

        return TopLabels(model.config, settings.top_k)


def _image_processor(settings: ModelSettings, files: "ModelFiles") -> Any:
    from transformers import AutoImageProcessor

    folder = files.folder(weights=False)
    try:
        return AutoImageProcessor.from_pretrained(
            folder, trust_remote_code=settings.trust_remote_code
        )
    except (ImportError, OSError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise SetupError(f"backend.model: its image processor does not work. {reason}") from error
