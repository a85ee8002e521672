"""The steps that a user writes: a function of one row, or a class that takes batches."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from shardwork.connectors.errors import SetupError
from shardwork.inference.steps.base import Step, StepCall, StepContext, row_by_row
from shardwork.inference.user_code import import_reference, is_reference

if TYPE_CHECKING:
    import pyarrow as pa


def _module_and_name(value: str) -> str:
    if not is_reference(value):
        raise ValueError("write it as module:name, such as redact:row")
    return value


Reference = Annotated[str, AfterValidator(_module_and_name)]


class FunctionStep(Step):
    """Your own function. The text `module:name` is short for this step."""

    type: Literal["function"]
    function: Reference = Field(description="`module:name` of a function from a row to a row.")

    @property
    def reference(self) -> str:
        return self.function

    def check(self, context: StepContext) -> Sequence[pa.Field]:
        return _declared_columns(context, import_function(context, self.function, "a row"))

    def load(self, context: StepContext, threads: int, gpu: bool) -> StepCall:
        function = import_function(context, self.function, "a row")
        return row_by_row(lambda item, row: function(row))


class ClassStep(Step):
    """Your own class."""

    type: Literal["class"]
    class_: Reference = Field(
        alias="class", description="`module:Name` of a class with `__call__(self, items, rows)`."
    )
    options: dict[str, Any] = Field({}, description="Keyword arguments for the class.")

    takes_items: ClassVar[bool] = True
    takes_batches: ClassVar[bool] = True

    @property
    def reference(self) -> str:
        return self.class_

    def check(self, context: StepContext) -> Sequence[pa.Field]:
        found = _import(context, self.class_)
        is_class = inspect.isclass(found) and "__call__" in dir(found)
        if not (is_class and _takes(found.__call__, "self", "items", "rows")):
            raise SetupError(
                f"{context.name}: {self.class_} must be a class with __call__(self, items, rows)."
            )
        try:
            inspect.signature(found).bind(**self.options)
        except TypeError as error:
            raise SetupError(f"{context.name}.options do not fit {self.class_}: {error}.") from None
        return _declared_columns(context, found)

    def load(self, context: StepContext, threads: int, gpu: bool) -> StepCall:
        instance: StepCall = _import(context, self.class_)(**self.options)
        return instance


def import_function(context: StepContext, reference: str, argument: str) -> Any:
    """Import a function of one argument, which `argument` describes."""
    found = _import(context, reference)
    if inspect.isclass(found):
        raise SetupError(
            f"{context.name}: {reference} is a class, where a function of {argument} is expected. "
            f'A step that is a class is written {{class: "{reference}"}}.'
        )
    if not (callable(found) and _takes(found, argument)) or inspect.iscoroutinefunction(found):
        raise SetupError(f"{context.name}: {reference} must be a plain function of {argument}.")
    return found


def _import(context: StepContext, reference: str) -> Any:
    return import_reference(
        context.name, reference, context.folder, context.import_timeout, context.objects
    )


def _takes(function: Any, *arguments: str) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        # Compiled code may have no signature.
        pass
    return True


def _declared_columns(context: StepContext, step: Any) -> Sequence[pa.Field]:
    import pyarrow as pa

    columns = getattr(step, "columns", pa.schema([]))
    if not isinstance(columns, pa.Schema):
        raise SetupError(
            f'{context.name}: `columns` must be a schema, such as pa.schema([("label", '
            "pa.string())])."
        )
    return list(columns)
