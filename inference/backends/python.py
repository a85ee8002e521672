"""The `python` backend: a class that the user wrote."""

import inspect
from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, field_validator

from shardwork.connectors.errors import SetupError
from shardwork.inference.backends.base import BackendCheck, BackendContext, BackendSettings, Profile
from shardwork.inference.backends.local import LocalBackend
from shardwork.inference.rows import Model
from shardwork.inference.settings import MayChange
from shardwork.inference.unit_size import UnitSize
from shardwork.inference.user_code import import_reference, is_reference, module_of


class PythonSettings(BackendSettings):
    """Your own class."""

    type: Literal["python"] = "python"
    class_: str = Field(
        alias="class", description="`module:Name`, imported from the current directory."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments for the class.")
    batch_size: Annotated[PositiveInt | None, MayChange] = Field(
        None, description="Rows per call. Default: 16 recordings, 8 images or 64 records."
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
        return Profile(may_use_gpu=True, takes_records=not self.context.has_media, modules=(module,))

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
        return BackendCheck(columns)

    def unit_size(self, workers: int, gpu: bool) -> UnitSize:
        if gpu or self.context.reads_records:
            return super().unit_size(workers, gpu)
        # Bytes bound the work, so that tiny files do not each make a tiny part.
        return UnitSize(4, 256, 8 << 20, workers)

    def load(self, pin: str | None, threads: int, gpu: bool) -> Model:
        from shardwork.inference.backends.user_model import UserModel

        batch_size = self.settings.batch_size or self.context.task.batch_size
        return UserModel(self._import_class()(**self.settings.options), batch_size)

    def _import_class(self) -> Any:
        return import_reference("backend.class", self.settings.class_, self.context.folder)
