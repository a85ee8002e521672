"""Writes the settings reference and the JSON Schema from the settings' own declarations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from shardwork.inference.backends.endpoint import Rate
from shardwork.inference.backends.registry import BACKENDS as BACKEND_TYPES
from shardwork.inference.endpoints.config import Column, RequestSettings
from shardwork.jobs.config.job import Container, Input, Job, Limits, Resources

HERE = Path(__file__).parent
BACKENDS = [one for one in BACKEND_TYPES.values() if one.model_fields["type"].default != "prepare"]

_OPENING = """# Reference

<!-- Written by `make docs`. To change it, change a setting's declaration. -->

Every setting of a [job file](settings.md). [job.schema.json](job.schema.json) has the same,
for an editor.
"""
_TYPES = {
    "string": "text",
    "integer": "whole number",
    "boolean": "true or false",
    "array": "list",
    "object": "mapping",
}


def schema() -> str:
    """With the short forms that validators expand. Rules between settings are not in it."""
    found = Job.model_json_schema()
    kinds, top = found["$defs"], found["properties"]
    text = {"type": "string"}

    def also(place: dict[str, Any], name: str, *forms: dict[str, Any]) -> None:
        place[name] = {
            "anyOf": [place[name], *forms],
            "description": place[name].get("description"),
        }

    for place, name in (
        (kinds["Input"]["properties"], "uri"),
        (kinds["Input"]["properties"], "keep"),
        (top, "clean"),
    ):
        also(place, name, text)
    also(top, "input", text, {"type": "array", "items": text})
    choices = [{"$ref": f"#/$defs/{one.__name__}"} for one in BACKENDS]
    top["backend"] = {"anyOf": choices, "description": top["backend"]["description"]}
    del kinds["PrepareSettings"]
    for backend in BACKENDS:
        one = kinds[backend.__name__]
        if one["properties"]["type"]["default"] not in ("torch", "python"):
            # A full resource name holds the project and the location.
            one["required"] = [
                "type",
                *(n for n in one["required"] if n not in ("project", "location")),
            ]
            one["properties"]["response"]["additionalProperties"] = {
                "anyOf": [text, {"$ref": "#/$defs/Column"}]
            }
        for name in {"version", "endpoint", "project", "model"} & one["properties"].keys():
            also(one["properties"], name, {"type": "number"})
    return (
        json.dumps({"$schema": "https://json-schema.org/draft/2020-12/schema", **found}, indent=1)
        + "\n"
    )


def reference() -> str:
    sections: list[tuple[str, str, type[BaseModel]]] = [
        ("The job", "", Job),
        *(
            (f"`{one.__name__.lower()}`", f"{one.__name__.lower()}.", one)
            for one in (Input, Resources, Limits, Container)
        ),
        *(
            (f"`backend.type: {one.model_fields['type'].default}`", "backend.", one)
            for one in BACKENDS
        ),
        ("`backend.request`", "backend.request.", RequestSettings),
        ("An entry of `backend.response`", "", Column),
        ("`backend.rate`", "backend.rate.", Rate),
    ]
    tables = (
        "\n".join(
            [
                f"## {title}\n",
                "| Setting | Takes | Default | Meaning |",
                "|---|---|---|---|",
                *_rows(prefix, model),
            ]
        )
        for title, prefix, model in sections
    )
    return "\n\n".join([_OPENING.strip(), *tables]) + "\n"


def _rows(prefix: str, model: type[BaseModel]) -> Iterator[str]:
    about = model.model_json_schema()
    for name, field in model.model_fields.items():
        if description := field.description:
            name, default = field.alias or name, field.default
            is_plain = isinstance(default, str | int | float)
            shown = (
                "required"
                if field.is_required()
                else f"`{json.dumps(default).strip(chr(34))}`"
                if is_plain
                else ""
            )
            takes = ", ".join(dict.fromkeys(_takes(about["properties"][name])))
            yield f"| `{prefix}{name}` | {takes} | {shown} | {description} |"


def _takes(about: dict[str, Any]) -> Iterator[str]:
    if choices := about.get("anyOf") or about.get("oneOf"):
        yield from (kind for choice in choices for kind in _takes(choice))
    elif "const" in about or "enum" in about:
        values = about.get("enum") or [about["const"]]
        yield from (f"`{json.dumps(value).strip(chr(34))}`" for value in values)
    elif (kind := about.get("type", "object")) != "null":
        yield _TYPES.get(kind, kind)


if __name__ == "__main__":
    (HERE / "reference.md").write_text(reference())
    (HERE / "job.schema.json").write_text(schema())
