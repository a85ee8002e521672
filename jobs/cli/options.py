"""The arguments and options that commands share."""

from typing import Annotated, get_args

import typer

from shardwork.connectors.errors import Cause


def _known_causes(causes: list[str] | None) -> list[str] | None:
    if unknown := set(causes or ()) - set(get_args(Cause)):
        raise typer.BadParameter(f"{unknown.pop()} is not one of {', '.join(get_args(Cause))}")
    return causes


JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A YAML job file, or its URL.")]
InputArgument = Annotated[str, typer.Argument(metavar="INPUT", help="A folder, glob or file.")]
OutputArgument = Annotated[str, typer.Argument(metavar="OUTPUT", help="A folder or bucket prefix.")]
ExistingOutput = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="An output, or its job file, which has `storage`.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting with a YAML value."),
]
Limit = Annotated[
    int | None, typer.Option(min=1, help="Stop when the output holds this many rows.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Delete the output and start again.")]
AllowChange = Annotated[
    bool, typer.Option("--allow-change", help="Keep the existing rows although settings differ.")
]
Mode = Annotated[
    str | None,
    typer.Option(metavar="exact|fast", help="`fast` changes some answers. [default: exact]"),
]
Text = Annotated[
    str | None,
    typer.Option(metavar="FIELD", help="Read this field of each record. [default: read images]"),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Causes = Annotated[
    list[str] | None,
    typer.Option("--cause", callback=_known_causes, help="Only rows with this cause. Repeatable."),
]
