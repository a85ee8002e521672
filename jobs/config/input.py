"""The `input` section of a job."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PrivateAttr,
    field_validator,
    model_validator,
)

from shardwork.connectors import uris
from shardwork.inference.settings import MayChange, Settings


def path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | os.PathLike) else value


ROW_SETTINGS = ("kind", "media", "text", "keep", "audio_track")
"""The settings under `input` that also hold for a request to a server."""

Location = Annotated[str, Field(min_length=1), BeforeValidator(path_as_text)]


class Input(Settings):
    """The `input` section: where the corpus is, and how its rows are read."""

    uri: Annotated[list[Location], BeforeValidator(one_or_many), MayChange] = Field(
        min_length=1,
        description="A folder, a glob, a brace range, a file, a `.txt` list of URIs, or a list of "
        "them.",
    )
    output: Annotated[Location | None, MayChange] = Field(
        None, description="In place of `uri`: another job's output, whose rows are the records."
    )
    kind: Literal["audio", "image"] | None = Field(
        None, description="For `predict`: the media to decode. Default: records, undecoded."
    )
    root: Location | None = Field(
        None,
        description="The folder that default ids are relative to. Default: the deepest that holds "
        "every `uri`.",
    )
    media: str | None = Field(
        None,
        description="The field with each row's media: a path, a URI or bytes. For tar, the "
        "member's extension.",
    )
    text: str | None = Field(
        None,
        min_length=1,
        description="For `embed` and `classify`: the field with each row's text. Default: they "
        "read images.",
    )
    media_root: Annotated[Location | None, MayChange] = Field(
        None, description="What a manifest's relative paths start from. Default: its own folder."
    )
    id: str | None = Field(None, description="The field with each row's id.")
    offset: str | None = Field(None, description="The field with the slice's start, in seconds.")
    duration: str | None = Field(None, description="The field with the slice's length, in seconds.")
    language: str | None = Field(
        None, description="The field with each row's language. It overrides the backend's."
    )
    audio_track: NonNegativeInt | None = Field(
        None,
        description="Which audio track of each file to read, from 0. Default: the one that the "
        "file marks as its default.",
    )
    keep: Annotated[list[str] | dict[str, str], BeforeValidator(one_or_many)] = Field(
        [], description="Fields or `key=value` folders to copy to the output as `input_<name>`."
    )
    on_change: Annotated[Literal["stop", "replace", "keep", "by_id"], MayChange] = Field(
        "stop", description="What to do about a file that changed after its rows were written."
    )
    allow_empty: Annotated[bool, MayChange] = Field(
        False, description="Whether a `uri` that matches nothing is a finished run."
    )
    delimiter: str | None = Field(
        None,
        pattern=r"^[\t !#-~]$",
        description="The separator of CSV and TSV cells. Default: the one that the header has.",
    )
    encoding: str | None = Field(
        None, description="Of CSV and TSV files, such as `cp1252` or `utf-16`. Default: UTF-8."
    )
    skip_rows: NonNegativeInt = Field(0, description="Lines above the header of a CSV or TSV file.")
    prepared: bool = Field(
        False, description="Whether `uri` is the output of `prepare`. A run detects this."
    )

    _id_is_key: bool = PrivateAttr(False)

    @model_validator(mode="before")
    @classmethod
    def _output_as_uri(cls, given: Any) -> Any:
        output = path_as_text(given.get("output")) if isinstance(given, dict) else None
        if not (output and isinstance(output, str)):
            return given
        named: Any = one_or_many(given.get("uri", output))
        if [uris.absolute(str(one)) for one in named] != [uris.absolute(output)]:
            raise ValueError("give uri or output, not both")
        return given | {"uri": [output]}

    @field_validator("delimiter", mode="before")
    @classmethod
    def _tab(cls, given: object) -> object:
        return "\t" if given in ("\\t", "tab") else given

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str | None) -> str | None:
        try:
            "a".encode(name or "utf-8")
        except (LookupError, ValueError):
            raise ValueError(f"{name!r} is no encoding. Try cp1252 or utf-16") from None
        return name

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.output and (self.id or self.on_change == "by_id"):
            raise ValueError("the rows of input.output keep their ids, so leave out id and by_id")
        if self.text and (self.kind or (self.media and not self.prepared)):
            raise ValueError("a row is a text or an image, so give text without media and kind")
        if self.on_change == "by_id" and not self.id:
            raise ValueError("on_change: by_id needs input.id")
        return self


def compares_rows(given: Input) -> bool:
    """Whether a changed file is compared with the output row by row."""
    return given.output is not None or (given.on_change == "by_id" and not given.prepared)


def id_is_key(given: Input) -> bool:
    """Whether `id` is never a path, as in an output of a release that had no paths."""
    return given._id_is_key


def with_id_as_key(given: Input) -> Input:
    given = given.model_copy()
    given._id_is_key = True
    return given
