"""The kinds of step, by their `type`."""

import os

from pydantic_core import PydanticCustomError

from shardwork.inference.steps.base import Step
from shardwork.inference.steps.speakers import SpeakersStep
from shardwork.inference.steps.user import ClassStep, FunctionStep
from shardwork.inference.steps.wer import WerStep

STEPS: dict[str, type[Step]] = {
    "function": FunctionStep,
    "class": ClassStep,
    "wer": WerStep,
    "speakers": SpeakersStep,
}


def step_type(given: dict[str, object]) -> object:
    return given.get("type", "class" if "class" in given else "function")


def parse_step(given: object) -> Step:
    """One entry of `steps`, which may be in a short form."""
    if isinstance(given, Step):
        return given
    if isinstance(given, str):
        given = {"type" if given in STEPS else "function": given}
    if not isinstance(given, dict):
        raise PydanticCustomError("step", "write it as module:function, or as a mapping")
    name = step_type(given)
    if not isinstance(name, str) or name not in STEPS:
        raise PydanticCustomError("step", f"type must be one of {', '.join(STEPS)}")
    settings = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in given.items()
    }
    return STEPS[name].model_validate({**settings, "type": name})
