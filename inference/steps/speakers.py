"""The `speakers` step: who said each word, by a diarization function or model."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from shardwork.connectors.errors import FatalError, SetupError, needs_extra
from shardwork.inference.models.checkpoint import read_json
from shardwork.inference.models.folder import model_folder
from shardwork.inference.models.source import is_path
from shardwork.inference.pinned_files import PinnedFiles
from shardwork.inference.rows import Answer
from shardwork.inference.steps.base import Step, StepCall, StepContext, StepError, row_by_row
from shardwork.inference.steps.user import Reference, import_function

if TYPE_CHECKING:
    from pathlib import Path

    import pyarrow as pa

    from shardwork.inference.models.files import ModelFiles


class SpeakersStep(Step):
    """Fills `speaker` in `segments`, which it splits at each change of speaker."""

    type: Literal["speakers"]
    function: Reference | None = Field(
        None, description="`module:name` of a function from samples to `(start, end, speaker)`s."
    )
    model: str | None = Field(
        None,
        min_length=1,
        description="Or a transformers diarization model: a hub name, folder or bucket prefix.",
    )
    revision: str | None = Field(
        None, description="A hub branch, tag or commit, pinned at the first run. Default: `main`."
    )

    takes_items: ClassVar[bool] = True
    adds_speakers: ClassVar[bool] = True

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.function) == bool(self.model):
            raise ValueError("give speakers either a function or a model")
        return self

    @property
    def reference(self) -> str | None:
        return self.function

    @property
    def model_path(self) -> str | None:
        return self.model if self.model and is_path(self.model) else None

    @property
    def hub_model(self) -> str | None:
        is_on_hub = self.model and not self.model_path
        return f"{self.model}@{self.revision or 'main'}" if is_on_hub else None

    @property
    def packages(self) -> tuple[str, ...]:
        return ("filelock", "librosa", "torch", "transformers") if self.model else ()

    def check_job(self, task_columns: Sequence[str], kept_fields: Sequence[str]) -> None:
        if "segments" not in task_columns:
            raise ValueError("speakers needs a transcript, which this task does not give")

    def check(self, context: StepContext) -> Sequence[pa.Field]:
        if self.function:
            import_function(context, self.function, "samples")
            return ()
        with self._model_files(context) as files:
            names = read_json(files.file, "config.json").get("architectures") or ()
        if not any(name.endswith("ForAudioFrameClassification") for name in names):
            raise SetupError(
                f"{context.name}.model: {self.model} is no transformers diarization model (one for "
                "AutoModelForAudioFrameClassification). For any other, such as pyannote's, give a "
                "function."
            )
        return ()

    def commit(self, context: StepContext) -> str | None:
        with self._model_files(context) as files:
            return files.pin()

    def files(self, context: StepContext) -> list[PinnedFiles]:
        if not self.model_path:
            return []
        setting = f"{context.name}.model"
        pin = context.pins.files.get(setting)
        return [model_folder(context.stores, self.model_path, pin, setting)]

    def model_folder(self, context: StepContext) -> Path | None:
        if not self.model:
            return None
        with self._model_files(context) as files:
            return files.folder()

    def load(self, context: StepContext, threads: int, gpu: bool) -> StepCall:
        from shardwork.inference.steps.speaker_turns import Turn, with_speakers

        diarize = self._diarizer(context, threads, gpu)

        def label(samples: Any, row: Answer) -> Answer:
            if not row.get("segments"):
                if row.get("text"):
                    raise StepError("speakers needs `segments`, and the backend gave none.")
                return row
            given = diarize(samples)
            given = list(given) if isinstance(given, Iterable) else [given]
            try:
                turns = [Turn.of(*turn) for turn in given]
            except (TypeError, ValueError):
                raise StepError(
                    "The function must give (start, end, speaker) for each turn, in seconds."
                ) from None
            return {**row, "segments": with_speakers(row["segments"], turns)}

        return row_by_row(label)

    def _diarizer(self, context: StepContext, threads: int, gpu: bool) -> Callable[[Any], Any]:
        if self.function:
            function: Callable[[Any], Any] = import_function(context, self.function, "samples")
            return function
        with self._model_files(context) as files:
            from shardwork.inference.models.speech.diarization import Diarizer

            diarizer = Diarizer(files.folder(), threads, gpu)
            files.check_unchanged()
            return diarizer

    @contextmanager
    def _model_files(self, context: StepContext) -> Iterator[ModelFiles]:
        """The model's files. Errors about them name this step's setting."""
        with needs_extra("torch", f"{context.name}.model"):
            for package in ("torch", "transformers"):
                if not importlib.util.find_spec(package):
                    raise ModuleNotFoundError(name=package)
        from shardwork.inference.models.files import HubFiles, StoredFiles

        assert self.model
        try:
            if self.hub_model:
                yield HubFiles(self.model, context.pins.commits.get(self.hub_model, self.revision))
            else:
                (pinned,) = self.files(context)
                yield StoredFiles(context.stores, self.model, pinned.pinned)
        except (SetupError, FatalError) as error:
            raise type(error)(str(error).replace("backend.", f"{context.name}.")) from error
