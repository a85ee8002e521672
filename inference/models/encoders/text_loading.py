"""Validation and loading of encoders for text."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from shardwork.connectors.errors import SetupError
from shardwork.inference.models.checkpoint import TOKENIZER_FILES, read_json, weight_files
from shardwork.inference.models.encoders.inputs import (
    EncoderInput,
    TextTokenizer,
)
from shardwork.inference.models.encoders.loading import EncoderLoader, once_per_process
from shardwork.inference.models.encoders.sentence_config import (
    DenseModule,
    SentenceConfig,
    read_sentence_config,
)
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.source import ModelSource
from shardwork.inference.rows import Preprocessor
from shardwork.inference.settings import MediaLimits

if TYPE_CHECKING:
    from shardwork.inference.models.encoders.network import EncoderNetwork
    from shardwork.inference.models.files import ModelFiles

# Their positions start after the padding token's id.
_OFFSET_POSITIONS = re.compile(
    "roberta|camembert|mpnet|longformer|data2vec-text|xmod|^ibert|luke|^esm"
)
_SAMPLES = ("A text.", "A text that is so much longer that the other one is padded to its length.")
_MAX_TOKENS_IF_UNSTATED = 512
_NO_LIMIT = 10**9


class _TextLoader(EncoderLoader):
    """What the loaders for text share."""

    batch_sizes = (64, 512)

    def preprocessor(self, source: ModelSource, limits: MediaLimits) -> Preprocessor:
        return once_per_process(self._tokenizer, source)

    def _check_files(self, files: "ModelFiles", config: dict[str, Any]) -> None:
        # Without one, transformers makes a tokenizer that knows no word.
        if not any(map(files.file, TOKENIZER_FILES)):
            raise SetupError(
                "backend.model: the model has no tokenizer, so it cannot read input.text. Save its "
                "tokenizer beside it."
            )
        self._sentence_config(files, config)

    def _sentence_config(self, files: "ModelFiles", config: dict[str, Any]) -> SentenceConfig:
        return SentenceConfig()

    def _tokenizer(self, settings: ModelSettings, files: "ModelFiles") -> TextTokenizer:
        from transformers import AutoTokenizer

        config = read_json(files.file, "config.json")
        sentence = self._sentence_config(files, config)
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                files.folder(weights=False), trust_remote_code=settings.trust_remote_code
            )
        except (ImportError, OSError, ValueError) as error:
            reason = " ".join(str(error).split())
            raise SetupError(f"backend.model: its tokenizer does not work. {reason}") from error
        return TextTokenizer(
            tokenizer,
            _max_tokens(sentence.max_tokens or tokenizer.model_max_length, config),
            sentence.prompt if settings.prompt is None else settings.prompt,
            lower_case=sentence.lower_case,
        )


class TextEmbedding(_TextLoader):
    """Loads a model for `embed` on text."""

    def _sentence_config(self, files: "ModelFiles", config: dict[str, Any]) -> SentenceConfig:
        return read_sentence_config(files.file, config)

    def _auto_class(self, config: dict[str, Any]) -> Any:
        from transformers import AutoModel, AutoModelForTextEncoding

        is_t5 = config.get("model_type") in ("t5", "mt5", "umt5")
        return AutoModelForTextEncoding if is_t5 else AutoModel

    def _encoder(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        model: Any,
        batch_size: int,
    ) -> tuple["EncoderNetwork", list[EncoderInput]]:
        from shardwork.inference.models.encoders.heads import PooledOutput, PooledTokens
        from shardwork.inference.models.encoders.network import EncoderNetwork

        texts = self._tokenizer(settings, files)
        samples = list(map(texts.tokenize, _SAMPLES))
        if hasattr(model, "get_text_features"):
            # Such a model finds its last token by its id, which may be the padding's too.
            return EncoderNetwork(
                model.get_text_features, PooledOutput(), model, batch_size
            ), samples
        sentence = self._sentence_config(files, config)
        layers = [_layer(files, module, model.device) for module in sentence.after_pooling]
        head = PooledTokens(sentence, layers, 0 if sentence.pools_prompt else texts.prompt_tokens)
        return EncoderNetwork(
            model, head, model, batch_size, pad_id=texts.tokenizer.pad_token_id
        ), samples


class TextLabelling(_TextLoader):
    """Loads a model for `classify` on text."""

    head_class = "ForSequenceClassification"

    def _auto_class(self, config: dict[str, Any]) -> Any:
        from transformers import AutoModelForSequenceClassification

        return AutoModelForSequenceClassification

    def _encoder(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        model: Any,
        batch_size: int,
    ) -> tuple["EncoderNetwork", list[EncoderInput]]:
        from shardwork.inference.models.encoders.heads import TopLabels
        from shardwork.inference.models.encoders.network import EncoderNetwork

        texts = self._tokenizer(settings, files)
        # A decoder finds its last token by the padding's id, and takes no batch without one.
        pad_id = getattr(model.config, "pad_token_id", None)
        encoder = EncoderNetwork(
            model,
            TopLabels(model.config, settings.top_k),
            model,
            1 if pad_id is None else batch_size,
            pad_id=pad_id if texts.tokenizer.padding_side == "right" else None,
        )
        return encoder, list(map(texts.tokenize, _SAMPLES))


def _max_tokens(stated: int, config: dict[str, Any]) -> int:
    """A tokenizer's limit may be missing, or more than its model has positions for."""
    config = config.get("text_config") or config
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if _OFFSET_POSITIONS.search(config.get("model_type", "")):
        positions -= 2
    limit = min(stated, positions) if positions > 0 else stated
    return int(limit) if limit < _NO_LIMIT else _MAX_TOKENS_IF_UNSTATED


def _layer(files: "ModelFiles", module: DenseModule | None, device: Any) -> Callable[[Any], Any]:
    import torch
    import torch.nn.functional as F

    from shardwork.inference.models.arithmetic import Arithmetic
    from shardwork.inference.models.weights import Weights

    if module is None:
        return partial(F.normalize, dim=1)
    paths = weight_files(lambda name: files.file(f"{module.folder}/{name}"))
    weight, bias = Weights.read(paths, Arithmetic(device)).affine("linear")
    activation = getattr(torch.nn, module.activation)()
    return lambda vectors: activation(F.linear(vectors, weight, bias))
