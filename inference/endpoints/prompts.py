"""Prompt templates. Only the job's own text is ever compiled: a record's is just a value."""

import json
from collections.abc import ItemsView, Iterable, Iterator, KeysView, ValuesView
from functools import cache
from typing import Any

from jinja2 import ChainableUndefined, StrictUndefined, TemplateError, Undefined, meta, nodes
from jinja2.filters import make_attrgetter
from jinja2.sandbox import ImmutableSandboxedEnvironment

from shardwork.connectors.errors import RowError, describe
from shardwork.connectors.field_paths import is_missing
from shardwork.connectors.text import storable

_WHOLE_RECORD = "record"
_LAZY = Iterator, KeysView, ValuesView, ItemsView


class _Missing(ChainableUndefined, StrictUndefined):
    """A field that is absent or null. A template may test it or give a default, but not use it."""

    __bool__ = Undefined.__bool__  # type: ignore[assignment]
    __eq__ = Undefined.__eq__  # type: ignore[assignment]
    __ne__ = Undefined.__ne__  # type: ignore[assignment]
    __hash__ = Undefined.__hash__  # type: ignore[assignment]


class _MissingOrMethod(_Missing):
    """An absent field such as `items`, which is the record's method only where it is called."""

    def __call__(self, *arguments: Any) -> Any:
        return getattr(self._undefined_obj, str(self._undefined_name))(*arguments)


class _RecordSandbox(ImmutableSandboxedEnvironment):
    """In it, all that a record has are its fields."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        is_record = isinstance(obj, dict)
        return self.getitem(obj, attribute) if is_record else super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if not isinstance(obj, dict):
            value = super().getitem(obj, argument)
        elif argument not in obj and argument in ("get", "items", "keys", "values"):
            return _MissingOrMethod(obj=obj, name=argument)
        else:
            value = obj.get(argument)
        return self.undefined(name=str(argument)) if is_missing(value) else value


def _as_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML, which costs tokens."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=_as_plain)


def _as_plain(value: Any) -> Any:
    """Filters such as `map` give iterators, whose text would be an address."""
    return list(value) if isinstance(value, _LAZY) else str(value)


def _printed(value: Any) -> Any:
    if isinstance(value, Undefined):
        return value
    if is_missing(value) or callable(value) or isinstance(value, bytes):
        raise TemplateError(f"it prints a {type(value).__name__}, which is not text")
    has_items = isinstance(value, (dict, list, tuple, *_LAZY))
    return storable(_as_json(value)) if has_items else value


def _joined(values: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
    """Jinja's own filter would print a null as None, and an object as Python's."""
    if attribute is not None:
        values = map(make_attrgetter(_sandbox, attribute), values)
    return str(d).join(str(_printed(value)) for value in values)


_sandbox = _RecordSandbox(undefined=_Missing, finalize=_printed, keep_trailing_newline=True)
# A missing field named `range` or `namespace` would otherwise be Jinja's.
_sandbox.globals.clear()
_sandbox.filters["tojson"] = _as_json
_sandbox.filters["join"] = _joined
_sandbox.tests["none"] = lambda value: value is None or isinstance(value, Undefined)


class PromptTemplate:
    """A compiled template. Making one raises ValueError."""

    def __init__(self, setting: str, source: str) -> None:
        self._setting = setting
        try:
            tree = _sandbox.parse(source)
            self._names = meta.find_undeclared_variables(tree)
            _refuse_escapes(tree)
            self._template = _sandbox.from_string(source)
        except (TemplateError, RecursionError) as error:
            line = f", line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ValueError(f"{setting}{line}: {str(error).rstrip('.')}") from None
        self.fields: dict[str, bool] = {}
        """The paths that it reads, and whether a record must have each."""
        for path, is_required in _fields_in(tree, self._names, is_required=True):
            self.fields[path] = is_required or self.fields.get(path, False)

    def render(self, record: dict[str, Any]) -> str:
        """Raises RowError."""
        fields = {_WHOLE_RECORD: record, **_nested(record)}
        values = {name: fields[name] for name in self._names if not is_missing(fields.get(name))}
        try:
            return self._template.render(values)
        except Exception as error:
            reason = error if isinstance(error, TemplateError) else describe(error)
            message = f"{self._setting} cannot be filled in from this record: {reason}."
            raise RowError("invalid_record", message) from None


@cache
def prompt_template(setting: str, source: str) -> PromptTemplate:
    return PromptTemplate(setting, source)


def _nested(record: dict[str, Any]) -> dict[str, Any]:
    """The record with each key that has a dot also as a path, as a table's columns may."""
    for key, value in list(record.items()):
        head, dot, rest = key.partition(".")
        if dot and isinstance(inner := record.get(head, {}), dict):
            record = {**record, head: _nested({**inner, rest: value})}
    return record


def _refuse_escapes(tree: nodes.Template) -> None:
    if any(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport))):
        raise TemplateError("a template cannot read other files")
    if any(name.name == "self" for name in tree.find_all(nodes.Name)):
        raise TemplateError('self is the template itself, so write record["self"] for that field')
    for node in tree.find_all(nodes.Getattr):
        if node.attr.startswith("__") and node.attr.endswith("__"):
            raise TemplateError(f"a template cannot reach Python's {node.attr}")


def _fields_in(
    node: nodes.Node, names: set[str], *, is_required: bool
) -> Iterator[tuple[str, bool]]:
    """A field is not required where the template may do without it."""
    if path := _path_of(node):
        if path[0] in names and (path := path[path[0] == _WHOLE_RECORD :]):
            yield ".".join(path), is_required
        return
    children = list(node.iter_child_nodes())
    if isinstance(node, nodes.Call) and isinstance(node.node, nodes.Getattr):
        # The last name is a method's.
        children[0] = node.node.node
    has_default = isinstance(node, nodes.Filter) and node.name in ("default", "d")
    if has_default or isinstance(
        node, nodes.If | nodes.CondExpr | nodes.Or | nodes.And | nodes.Test
    ):
        is_required = False
    for child in children:
        yield from _fields_in(child, names, is_required=is_required)


def _path_of(node: nodes.Node) -> list[str] | None:
    if isinstance(node, nodes.Name):
        return [node.name] if node.ctx == "load" else None
    if isinstance(node, nodes.Getattr):
        key = node.attr
    elif isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        key = node.arg.value
    else:
        return None
    above = _path_of(node.node)
    return [*above, key] if above and isinstance(key, str) else None
