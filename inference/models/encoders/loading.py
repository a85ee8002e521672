"""What the loaders of encoders share. Only a worker's calls import torch and transformers."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from shardwork.connectors.errors import SetupError
from shardwork.inference.models.cpu import Cpu, Precision
from shardwork.inference.models.devices import is_out_of_memory
from shardwork.inference.models.encoders.inputs import (
    EncoderInput,
)
from shardwork.inference.models.settings import ModelSettings
from shardwork.inference.models.source import ModelSource
from shardwork.inference.rows import Preprocessor
from shardwork.inference.settings import MediaLimits
from shardwork.inference.unit_size import UnitSize

if TYPE_CHECKING:
    from shardwork.inference.models.arithmetic import Arithmetic
    from shardwork.inference.models.encoders.network import EncoderNetwork
    from shardwork.inference.models.files import ModelFiles

T = TypeVar("T")

# Relative to a row's largest value. Rounding alone stays below it.
_PADDING_TOLERANCE = 2e-5

_loaded: dict[tuple[object, ...], Any] = {}


def unit_size(gpu: bool, has_media: bool) -> UnitSize:
    if has_media:
        return UnitSize(64, 256, 256 << 20) if gpu else UnitSize(8, 64, 64 << 20)
    if gpu:
        return UnitSize(512, 4096, 16 << 20, row_limit=32_768)
    return UnitSize(64, 512, 16 << 20, row_limit=8192)


class EncoderLoader(ABC):
    """The `ModelLoader` of one task on one kind of input."""

    head_class: ClassVar[str | None] = None
    """The end of the name of a model that has the task's head, if it needs one."""
    batch_sizes: ClassVar[tuple[int, int]]
    """On a CPU, and on a GPU."""

    def check(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        precision: Precision,
    ) -> int | None:
        names = [*(config.get("architectures") or []), *config.get("auto_map", ())]
        head = self.head_class
        if head and names and not any(head in name for name in names):
            raise SetupError(
                f"backend.model: this is a {names[0]}, and this job needs a model {head}. For "
                "text, set input.text. The python backend can run any model."
            )
        self._check_files(files, config)
        return None

    def fast_precision(
        self, settings: ModelSettings, files: "ModelFiles", config: dict[str, Any], cpu: Cpu
    ) -> Precision:
        if cpu.bfloat16:
            return "bfloat16"
        return "int8" if cpu.int8 else "float32"

    def load(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        arithmetic: "Arithmetic",
    ) -> "EncoderNetwork":
        """With `dtype: auto`, a model that fails at a lower precision is loaded in float32."""
        from shardwork.inference.models.encoders.network import model_dtype, use_kernels
        from shardwork.inference.models.pretrained import load_pretrained

        try:
            model = load_pretrained(
                self._auto_class(config),
                files.folder(),
                arithmetic.device,
                model_dtype(arithmetic),
                trust_remote_code=settings.trust_remote_code,
            )
        except (ImportError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise SetupError(
                f"backend.model: it cannot be loaded for this task. {reason}"
            ) from error
        use_kernels(model, arithmetic)
        batch_size = settings.batch_size or self.batch_sizes[not arithmetic.is_cpu]
        encoder, samples = self._encoder(settings, files, config, model, batch_size)
        try:
            encoder(samples[:1])
            tolerance = _PADDING_TOLERANCE * (1 if arithmetic.precision == "float32" else 2000)
            encoder.check_padding(samples[0].arrays(), samples[-1].arrays(), tolerance)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if settings.dtype != "auto" or arithmetic.precision == "float32":
                raise SetupError(f"backend.model: it fails on a plain input. {error!r}") from error
            return self.load(settings, files, config, replace(arithmetic, precision="float32"))
        return encoder

    @abstractmethod
    def preprocessor(self, source: ModelSource, limits: MediaLimits) -> Preprocessor: ...

    @abstractmethod
    def _check_files(self, files: "ModelFiles", config: dict[str, Any]) -> None: ...

    @abstractmethod
    def _auto_class(self, config: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _encoder(
        self,
        settings: ModelSettings,
        files: "ModelFiles",
        config: dict[str, Any],
        model: Any,
        batch_size: int,
    ) -> tuple["EncoderNetwork", list[EncoderInput]]:
        """With inputs to try it on, the shortest first."""


def once_per_process(load: Callable[[ModelSettings, "ModelFiles"], T], source: ModelSource) -> T:
    key = (load, source.settings.model_dump_json(), source.pin, source.files_pin)
    if key not in _loaded:
        _loaded[key] = load(source.settings, source.files())
    loaded: T = _loaded[key]
    return loaded
