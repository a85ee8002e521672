"""The one progress bar of a run in Jupyter."""

import html
import sys
from typing import Any


def in_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


class NotebookBar:
    """A cell's output that is replaced in place."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, done: int, total: int, line: str) -> None:
        size = f' value="{done}" max="{total}"' if total else ""
        self._display(
            {"text/html": f"<progress{size}></progress> {html.escape(line)}", "text/plain": line}
        )

    def _display(self, content: dict[str, str]) -> None:
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(
                content, raw=True, display_id=True
            )

    def clear(self) -> None:
        self._display({"text/plain": ""})
