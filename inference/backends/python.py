"""The `python` backend: a class that the user wrote."""

import inspect
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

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
    batch_size: Annotated[PositiveInt | None, MayChange] = Field(
        None,
        description="Rows per call. Default: 16 recordings, 8 images or 64 records. "
        "An Arrow class gets up to 8,192 while a call takes under half a second.",
    )

    @field_validator("class_")
    @classmethod
    def _module_and_name(cls, value: str) -> str:
        if not is_reference(value):
            raise ValueError("write it as module:Name, such as my_model:Sentiment")
        return value

    def build(self, context: BackendContext) -> "PythonBackend":
        return PythonBackend(self, context)


class PythonBackend(LocalBackend[PythonSettings]):
    """Checks the user's class on the driver, and makes one instance in each worker."""

    @property
    def profile(self) -> Profile:
        module = module_of(self.settings.class_)
        return Profile(
            may_use_gpu=True, takes_records=not self.context.has_media, modules=(module,)
        )

    def require_packages(self) -> None:
        self._import_class()

    def check(self, pin: str | None) -> BackendCheck:
        import pyarrow as pa

        user_class = self._import_class()
        name = self.settings.class_
        if not inspect.isclass(user_class) or "__call__" not in dir(user_class):
            raise SetupError(f"backend.class: {name} must be a class with __call__(self, batch).")
        try:
            inspect.signature(user_class).bind(**self.settings.options)
        except TypeError as error:
            raise SetupError(f"backend.options do not fit {name}: {error}.") from error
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
        instance = user_class(**self.settings.options)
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

    def _import_class(self) -> Any:
        return import_reference("backend.class", self.settings.class_, self.context.folder)


def _takes_arrow(task: "Task") -> bool:
    return task.media.is_record and not task.columns
