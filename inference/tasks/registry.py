"""The list of tasks. Each is imported on first use, so that a mistyped job fails at once."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from shardwork.inference.tasks.base import Task

TASKS = {
    "transcribe": "shardwork.inference.tasks.transcribe",
    "detect": "shardwork.inference.tasks.detect",
    "predict": "shardwork.inference.tasks.predict",
    "generate": "shardwork.inference.tasks.generate",
    "embed": "shardwork.inference.tasks.embed",
    "classify": "shardwork.inference.tasks.classify",
}
"""By each task's name, the module whose `TASK` it is."""


def load_task(name: str) -> "Task":
    task: Task = importlib.import_module(TASKS[name]).TASK
    return task


def all_tasks() -> list["Task"]:
    """With their forms for text."""
    tasks = list(map(load_task, TASKS))
    return tasks + [task.of_text for task in tasks if task.of_text]


def task_names(fits: Callable[["Task"], object]) -> str:
    """For a message: the tasks that fit, such as `transcribe or detect`."""
    return " or ".join(dict.fromkeys(task.name for task in all_tasks() if fits(task)))
