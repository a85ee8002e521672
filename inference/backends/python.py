"""The `python` backend: a class that the user wrote."""

import inspect
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt, ValidationInfo, field_validator

from shardwork.connectors.errors import SetupError
from shardwork.inference.backends.base import BackendCheck, BackendContext, BackendSettings, Profile
from shardwork.inference.backends.local import LocalBackend
from shardwork.inference.rows import Model
from shardwork.inference.settings import MayChange
from shardwork.inference.tasks.registry import task_names
from shardwork.inference.unit_size import UnitSize
from shardwork.inference.user_code import import_reference, is_reference, module_of

if TYPE_CHECKING:
    import pyarrow as pa

    from shardwork.inference.tasks.base import Task

_MAX_RECORDS = 65_536
_MAX_MEDIA_ROWS = 1024


class PythonSettings(BackendSettings):
    """Your own class."""

    type: Literal["python"] = "python"
    class_: str = Field(
        alias="class", description="`module:Name`, imported from the current directory."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments for the class.")
    files: dict[str, str] = Field(
        {},
        description="Files or folders in any store, by name. The class gets their local paths as "
        "further keyword arguments.",
    )
    batch_size: Annotated[PositiveInt | None, MayChange] = Field(
        None,
        description="Rows per call. Default: 16 recordings, 8 images or 64 records or texts. "
        "An Arrow class gets up to 8,192 while a call takes under half a second.",
    )

    @field_validator("class_")
    @classmethod
    def _module_and_name(cls, value: str) -> str:
        if not is_reference(value):
            raise ValueError("write it as module:Name, such as my_model:Sentiment")
        return value

    @field_validator("files", mode="before")
    @classmethod
    def _paths_as_text(cls, files: object) -> object:
        if not isinstance(files, dict):
            raise ValueError("write it as a mapping, such as {weights: s3://models/shelf.pt}")
        return {
            name: os.fspath(path) if isinstance(path, os.PathLike) else path
            for name, path in files.items()
        }

    @field_validator("files")
    @classmethod
    def _named_as_arguments(cls, files: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for name, path in files.items():
            if not name.isidentifier():
                raise ValueError(f"{name!r} cannot be the name of a keyword argument")
            if name in info.data.get("options", ()):
                raise ValueError(f"{name} is in backend.options too. Remove one of them")
            if not path:
                raise ValueError(f"{name} needs a path or a URL")
        return files

    def build(self, context: BackendContext) -> "PythonBackend":
        return PythonBackend(self, context)

    def paths(self) -> dict[str, str]:
        return {f"files.{name}": path for name, path in self.files.items()}


class PythonBackend(LocalBackend[PythonSettings]):
    """Checks the user's class on the driver, and makes one instance in each worker."""

    @property
    def profile(self) -> Profile:
        module = module_of(self.settings.class_)
        takes_records = self.context.task.reads_whole_records and not self.context.has_media
        return Profile(
            may_use_gpu=True,
            takes_records=takes_records,
            has_plain_items=not takes_records,
            modules=(module,),
        )

    def require_packages(self) -> None:
        self._import_class(self.context.limits.row_timeout)

    def check(self, pin: str | None) -> BackendCheck:
        import pyarrow as pa

        user_class = self._import_class(self.context.limits.row_timeout)
        name = self.settings.class_
        if not inspect.isclass(user_class) or "__call__" not in dir(user_class):
            raise SetupError(f"backend.class: {name} must be a class with __call__(self, batch).")
        try:
            inspect.signature(user_class).bind(**self.settings.options, **self.settings.files)
        except TypeError as error:
            given = (
                "backend.options and backend.files" if self.settings.files else "backend.options"
            )
            raise SetupError(f"{given} do not fit {name}: {error}.") from error
        columns = getattr(user_class, "columns", pa.schema([]))
        if not isinstance(columns, pa.Schema) or not (columns or self.context.task.columns):
            raise SetupError(
                f"backend.class: {name} must declare its answer's columns on the class, such as "
                'columns = pa.schema([("label", pa.string())]).'
            )
        return BackendCheck(columns, self._input_schema(user_class))

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        if gpu or self.context.reads_records:
            size = super().unit_size(workers, gpu)
        else:
            # Bytes bound the work, so that tiny files do not each make a tiny part.
            size = UnitSize(4, 256, 8 << 20, workers)
        # Nothing is known of the class's speed until it has run.
        min_rows = max(size.min_rows, self.settings.batch_size or 0)
        max_rows = max(size.max_rows, 2 * min_rows)
        row_limit = max(max_rows, _MAX_MEDIA_ROWS if self.context.has_media else _MAX_RECORDS)
        return replace(size, min_rows=min_rows, max_rows=max_rows, row_limit=row_limit)

    def load(self, pin: str | None, threads: int, gpu: bool) -> Model:
        from shardwork.inference.backends.arrow_model import ArrowModel
        from shardwork.inference.backends.user_model import UserModel

        user_class = self._import_class()
        files = dict(zip(self.settings.files, self.files(), strict=True))
        paths = {name: str(one.path()) for name, one in files.items()}
        instance = user_class(**self.settings.options, **paths)
        for one in files.values():
            one.check_unchanged()
        batch_size = self.settings.batch_size or self.context.task.batch_size
        if self._input_schema(user_class):
            return ArrowModel(instance, batch_size, grows=not self.settings.batch_size)
        return UserModel(instance, batch_size)

    def _input_schema(self, user_class: type) -> "pa.Schema | None":
        """The fields that an Arrow class reads. None for a class that takes dicts."""
        import pyarrow as pa

        name, task = self.settings.class_, self.context.task
        schema = getattr(user_class, "input_schema", None)
        batch_format = getattr(user_class, "batch_format", None)
        if batch_format == "pyarrow" and isinstance(schema, pa.Schema):
            raise SetupError(f'backend.class: {name} must spell its batch_format "arrow".')
        if batch_format != "arrow":
            return None
        if not _takes_arrow(task):
            raise SetupError(
                f'backend.class: {name} has batch_format = "arrow", which is only for task: '
                f"{task_names(_takes_arrow)}."
            )
        if not (isinstance(schema, pa.Schema) and schema):
            raise SetupError(
                f"backend.class: {name} must declare the fields that it reads on the class, such "
                'as input_schema = pa.schema([("text", pa.string())]).'
            )
        for field in schema:
            if pa.types.is_dictionary(field.type) and field.type.index_type.bit_width < 32:
                raise SetupError(
                    f"backend.class: in {name}'s input_schema, {field.name!r} could have more "
                    f"values than {field.type.index_type} can index. Use int32."
                )
        return schema

    def _import_class(self, timeout: float | None = None) -> Any:
        context, name = self.context, self.settings.class_
        return import_reference("backend.class", name, context.folder, timeout, context.objects)


def _takes_arrow(task: "Task") -> bool:
    return task.media.is_record and not task.columns
