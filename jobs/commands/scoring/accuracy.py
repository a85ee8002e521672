"""An output's accuracy against references: overall, by a kept field, and its worst rows."""

from collections import defaultdict
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from shardwork.connectors.errors import SetupError
from shardwork.connectors.text import counted
from shardwork.jobs.commands.report.charts import Least
from shardwork.jobs.commands.scoring.coco import Annotations, Detections, Evaluation
from shardwork.jobs.commands.scoring.wer import Ratio, Words
from shardwork.jobs.output.reader import OutputReader

SHOWN_ROWS = 6

_MOST_GROUPS = 50
_OTHERS = "(others)"


class Group(BaseModel):
    name: str
    rows: int
    value: float | None


class Accuracy(BaseModel):
    metric: str
    value: float | None
    """With the failed rows, as rows in which nothing was heard or found."""
    without_failed: float | None
    rows: int
    failed: int
    unscored: int
    """Rows that have no reference."""
    method: str
    by: str | None = None
    groups: list[Group] = []


class NoMatch(SetupError):
    """No row has a reference, as may be while a job is young."""


class Scorer(Protocol):
    columns: list[str]

    def add(self, table: pa.Table) -> None: ...

    def finish(self) -> tuple[Accuracy, list[dict[str, Any]]]:
        """Also gives the worst rows."""


def scorer(landed: OutputReader, reference: str | None, by: str | None, raw: bool) -> Scorer | None:
    if not reference:
        if by or raw:
            raise SetupError("--by and --raw need --reference.")
        return None
    group = landed.kept_column("--by", by) if by else None
    if landed.task == "detect":
        return BoxScorer(Annotations(reference), group)
    return _WordScorer(reference_column(landed, reference), group, Words(raw))


def reference_column(landed: OutputReader, reference: str) -> str:
    if "text" not in landed.answers or landed.schema.field("text").type != pa.string():
        raise SetupError(
            "--reference scores transcripts and detections, and this output has neither."
        )
    column = landed.kept_column("--reference", reference)
    if landed.schema.field(column).type not in (pa.string(), pa.large_string()):
        raise SetupError(f"--reference: the kept field {reference!r} is not text.")
    return column


def word_method(column: str, words: Words) -> str:
    how = "as they are" if words.raw else "in lower case and without punctuation"
    return f"Words are compared with {column} {how}. A failed row counts with all its words missed."


class _WordScorer:
    def __init__(self, reference: str, by: str | None, words: Words) -> None:
        self._reference, self._by, self._words = reference, by, words
        self.columns = [reference, *filter(None, [by])]
        self._all, self._succeeded, self._unscored = Ratio(), Ratio(), 0
        self._groups: dict[str, Ratio] = defaultdict(Ratio)
        self._worst = Least(SHOWN_ROWS)

    def add(self, table: pa.Table) -> None:
        self._unscored += table[self._reference].null_count
        if not (table := table.filter(pc.is_valid(table[self._reference]))):
            return
        said, heard = table[self._reference].to_pylist(), table["text"].to_pylist()
        errors, words = self._words.errors(said, heard)
        good = table["error"].is_null().to_numpy()
        self._all.add(errors, words)
        self._succeeded.add(errors[good], words[good])
        # Short rows reach any rate by chance.
        self._worst.add(table, np.where(good & (errors > 0), -errors / (words + 5), np.nan))
        if self._by:
            rows: dict[str, list[int]] = defaultdict(list)
            for row, value in enumerate(table[self._by].to_pylist()):
                rows[_name(value)].append(row)
            for name, some in rows.items():
                fits = name in self._groups or len(self._groups) < _MOST_GROUPS
                self._groups[name if fits else _OTHERS].add(errors[some], words[some])

    def finish(self) -> tuple[Accuracy, list[dict[str, Any]]]:
        worst = self._worst.rows
        for row in worst:
            row["stretches"] = list(self._words.differences(row[self._reference], row["text"]))
        groups = [Group(name=n, rows=one.rows, value=one.value) for n, one in self._groups.items()]
        return Accuracy(
            metric="WER",
            value=self._all.value,
            without_failed=self._succeeded.value,
            rows=self._all.rows,
            failed=self._all.rows - self._succeeded.rows,
            unscored=self._unscored,
            method=word_method(self._reference, self._words),
            by=self._by,
            groups=sorted(groups, key=lambda group: -(group.value or 0)),
        ), worst


class BoxScorer:
    """Holds the rows that the annotations name, so those bound its memory."""

    def __init__(self, annotations: Annotations, by: str | None) -> None:
        self._annotations, self._by = annotations, by
        self.columns = list(filter(None, [by]))
        self.rows: dict[Any, dict[str, Any]] = {}
        self._unscored, self._ambiguous = 0, False

    def add(self, table: pa.Table) -> None:
        places: dict[Any, int] = {}
        names = table["id"].to_pylist(), table["source"].to_pylist()
        for place, image in enumerate(map(self._annotations.image_of, *names)):
            if image in self.rows or image in places:
                self._ambiguous = True
            elif image is not None:
                places[image] = place
        self._unscored += len(table) - len(places)
        if places:
            self.rows |= zip(places, table.take(list(places.values())).to_pylist(), strict=True)

    def evaluation(self, images: list[Any]) -> Evaluation:
        if not images:
            raise NoMatch(
                f"--reference: no image in {self._annotations.name} is a row of the output. Rows "
                "are matched by the end of their path, or by input.id."
            )
        found: dict[Any, Detections] = {one: self.rows[one]["detections"] for one in images}
        return Evaluation(self._annotations, found)

    def method(self, evaluation: Evaluation) -> str:
        absent = len(self._annotations.dataset["images"]) - len(evaluation.images)
        unknown = ", ".join(evaluation.unknown_labels[:8])
        return (
            "At IoU 0.5 to 0.95, of the boxes above the job's threshold. A failed row counts as an "
            "image with no box."
            + f" Left out, with no row: {counted(absent, 'annotated image')}." * bool(absent)
            + f" Labels that the annotations lack are left out: {unknown}." * bool(unknown)
            + " Several rows match one image, and only the first counts." * self._ambiguous
        )

    def finish(self) -> tuple[Accuracy, list[dict[str, Any]]]:
        evaluation, rows = self.evaluation(list(self.rows)), self.rows
        good = [image for image, row in rows.items() if not row["error"]]
        groups: dict[str, list[Any]] = defaultdict(list)
        for image, row in rows.items() if self._by else ():
            name = _name(row[self._by or ""])
            groups[name if name in groups or len(groups) < _MOST_GROUPS else _OTHERS].append(image)
        mistakes, worst = evaluation.mistakes(), []
        for image in sorted(good, key=lambda image: -sum(mistakes[image]))[:SHOWN_ROWS]:
            if any(mistakes[image]):
                note = "{} missed, {} not annotated".format(*mistakes[image])
                worst.append(rows[image] | {"note": note, "truth": evaluation.objects(image)})
        scored = [
            Group(name=n, rows=len(g), value=evaluation.mean_ap(g)) for n, g in groups.items()
        ]
        return Accuracy(
            metric="mAP",
            value=evaluation.mean_ap(),
            without_failed=evaluation.mean_ap(good),
            rows=len(rows),
            failed=len(rows) - len(good),
            unscored=self._unscored,
            method=self.method(evaluation),
            by=self._by,
            groups=sorted(scored, key=lambda group: group.value or 0),
        ), worst


def _name(value: object) -> str:
    return "(none)" if value is None else str(value)[:80]
