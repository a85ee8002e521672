"""Joins two outputs by id, and says how the second differs from the first."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from shardwork.connectors.errors import SetupError
from shardwork.inference.columns import as_text
from shardwork.jobs.commands.compare.join import OF_B, Pairing
from shardwork.jobs.commands.report.charts import Least
from shardwork.jobs.commands.review import distances
from shardwork.jobs.commands.review.cards import Card, card, clipped
from shardwork.jobs.commands.review.pages import page_destination, write_page
from shardwork.jobs.commands.scoring.accuracy import (
    SHOWN_ROWS,
    BoxScorer,
    reference_column,
    word_method,
)
from shardwork.jobs.commands.scoring.coco import Annotations, margin_of_change
from shardwork.jobs.commands.scoring.wer import Ratio, Words
from shardwork.jobs.output.reader import OutputReader

_EXAMPLES = 5
_WHOLE_ANSWERS = ("prediction", "raw_response")


class Side(BaseModel):
    output: str
    model: str
    rows: int
    failed: int
    rows_per_second: float | None
    only_here: int = 0


class Change(BaseModel):
    metric: str
    a: float | None
    b: float | None
    change: float | None
    interval: tuple[float, float] | None
    """Of the change, at 95%."""
    rows: int
    failed: tuple[int, int]
    method: str


class Comparison(BaseModel):
    a: Side
    b: Side
    joined: int = 0
    both_succeeded: int = 0
    agreeing: int = 0
    agreement: float | None = None
    mended: int = 0
    newly_failed: int = 0
    both_failed: int = 0
    speedup: float | None = None
    mended_examples: list[dict[str, str]] = []
    newly_failed_examples: list[dict[str, str]] = []
    largest_differences: list[dict[str, Any]] = []
    accuracy: Change | None = None
    warnings: list[str] = []
    page: str | None = None


def compare(
    first: str, second: str, reference: str | None, raw: bool, to: str | None, media: bool
) -> Comparison:
    a, b = OutputReader(first), OutputReader(second)
    if a.task != b.task:
        raise SetupError(f"{a.name} is of task: {a.task}, and {b.name} of task: {b.task}.")
    if empty := [landed.name for landed in (a, b) if not landed.summary.rows]:
        raise SetupError(f"{empty[0]} has no rows yet.")
    place = page_destination(to, a, b) if to else None
    joining = _Joining(a, b, reference, raw)
    for pairs in joining.pairs():
        joining.add(pairs)
    result = joining.finish()
    if place:
        cards = joining.cards(media)
        result.page = write_page("compare.html", place, result=result, cards=cards, task=a.task)
    return result


class _Joining:
    def __init__(self, a: OutputReader, b: OutputReader, reference: str | None, raw: bool) -> None:
        self._a, self._b = a, b
        self._result = Comparison(a=_side(a), b=_side(b), warnings=a.caveat + b.caveat)
        self._compared = {"transcribe": ["text"], "detect": ["detections"]}.get(a.task) or [
            name for name in a.answers if name in b.answers
        ]
        # An endpoint's whole answer may hold a time or a request's id.
        self._compared = [n for n in self._compared if n not in _WHOLE_ANSWERS] or self._compared[
            :1
        ]
        if not self._compared:
            raise SetupError(f"The outputs share no answer: {a.answers} and {b.answers}.")
        facts = {"transcribe": ["duration"], "detect": ["width", "height"]}.get(a.task, [])
        self._columns = ["id", "source", "error", "error_message", *self._compared, *facts]
        self._reference, self._boxes = None, None
        if reference and a.task == "detect":
            annotations = Annotations(reference)
            self._boxes = BoxScorer(annotations, None), BoxScorer(annotations, None)
        elif reference:
            has_it = b if reference in b.kept and reference not in a.kept else a
            if "text" not in self._compared:
                raise SetupError("--reference scores transcripts and detections.")
            self._reference = has_it, reference_column(has_it, reference)
        self._words = Words(raw) if a.task == "transcribe" or self._reference else None
        self._largest, self._pairing = Least(SHOWN_ROWS), Pairing()
        self._errors, self._failed = (Ratio(), Ratio(), Ratio()), np.zeros(2, np.int64)

    def pairs(self) -> Iterator[pa.Table]:
        def tables(landed: OutputReader) -> Iterator[pa.Table]:
            more = [self._reference[1]] if self._reference and self._reference[0] is landed else []
            return landed.tables([*self._columns, *more])

        rows = max(self._a.summary.rows, self._b.summary.rows)
        return self._pairing.pairs(tables(self._a), tables(self._b), rows)

    def add(self, pairs: pa.Table) -> None:
        result = self._result
        was, now = (pairs[side + "error"].is_null().to_numpy() for side in ("", OF_B))
        result.joined += len(pairs)
        result.mended += int((now & ~was).sum())
        result.newly_failed += int((was & ~now).sum())
        result.both_failed += int((~was & ~now).sum())
        _note_failures(result.mended_examples, pairs.filter(now & ~was), "")
        _note_failures(result.newly_failed_examples, pairs.filter(was & ~now), OF_B)
        if good := pairs.filter(was & now):
            apart = sum(
                (self._distances(good, name) for name in self._compared), np.zeros(len(good))
            )
            result.both_succeeded += len(good)
            result.agreeing += int((apart == 0).sum())
            self._largest.add(good, np.where(apart > 0, -apart, np.nan))
        if self._boxes:
            for scorer, side in zip(self._boxes, ("", OF_B), strict=True):
                names = ["id", "source", "error", "detections"]
                scorer.add(pairs.select([side + name for name in names]).rename_columns(names))
        if self._reference and self._words:
            column = OF_B * (self._reference[0] is not self._a) + self._reference[1]
            known = pairs.filter(pc.is_valid(pairs[column]))
            said = known[column].to_pylist()
            (old, words), (new, _) = (
                self._words.errors(said, known[side + "text"].to_pylist()) for side in ("", OF_B)
            )
            for ratio, errors in zip(self._errors, (old, new, new - old), strict=True):
                ratio.add(errors, words)
            self._failed += [len(known) - known[side + "error"].null_count for side in ("", OF_B)]

    def finish(self) -> Comparison:
        result = self._result
        if not result.joined:
            raise SetupError(
                "The outputs share no id. Give both jobs the same input.id or input.root."
            )
        result.a.only_here, result.b.only_here = self._pairing.alone
        if self._pairing.repeats:
            result.warnings.append(
                "Some ids are repeated. Their rows are paired in order of source."
            )
        if result.both_succeeded:
            result.agreement = result.agreeing / result.both_succeeded
        if result.a.rows_per_second and result.b.rows_per_second:
            result.speedup = result.b.rows_per_second / result.a.rows_per_second
        result.largest_differences = [
            {"id": row["id"], **self._answers(row)} for row in self._largest.rows
        ]
        result.accuracy = self._word_change() or self._box_change()
        return result

    def cards(self, media: bool) -> list[Card]:
        cards = []
        for row in self._largest.rows:
            new = {
                name.removeprefix(OF_B): value
                for name, value in row.items()
                if name.startswith(OF_B)
            }
            if self._a.task == "detect":
                new["truth"] = row["detections"]
            elif self._a.task == "transcribe" and self._words:
                new["stretches"] = list(self._words.differences(row["text"], new["text"]))
            else:
                differing = (name for name in self._compared if row[name] != new[name])
                told = (
                    (name, "{a} → {b}".format(**_apart(row[name], new[name]))) for name in differing
                )
                new["fields"] = list(told)[:12]
            cards.append(card(self._b, new, media))
        return cards

    def _distances(self, good: pa.Table, name: str) -> distances.Distances:
        old, new = good[name], good[OF_B + name]
        if name == "text" and self._words:
            return distances.of_words(old, new, self._words)
        if name in _WHOLE_ANSWERS and old.type == new.type == pa.string():
            return distances.of_json(old, new)
        return (distances.of_boxes if self._a.task == "detect" else distances.of_values)(old, new)

    def _answers(self, row: dict[str, Any]) -> dict[str, str]:
        if self._a.task == "detect":
            found = (
                [
                    (d["label"], *(round(x) if math.isfinite(x) else x for x in d["box"]))
                    for d in row[side + "detections"] or ()
                ]
                for side in ("", OF_B)
            )
            old, new = found
            return _apart(
                [box for box in old if box not in new], [box for box in new if box not in old]
            )
        names = [name for name in self._compared if row[name] != row[OF_B + name]]
        if len(self._compared) == 1:
            return _apart(row[self._compared[0]], row[OF_B + self._compared[0]])
        return _apart(*({name: row[side + name] for name in names} for side in ("", OF_B)))

    def _word_change(self) -> Change | None:
        if not (self._reference and self._words):
            return None
        old, new, change = self._errors
        return Change(
            metric="WER",
            a=old.value,
            b=new.value,
            change=change.value,
            interval=change.interval,
            rows=change.rows,
            failed=tuple(self._failed.tolist()),
            method=word_method(self._reference[1], self._words),
        )

    def _box_change(self) -> Change | None:
        if not self._boxes:
            return None
        images = [image for image in self._boxes[0].rows if image in self._boxes[1].rows]
        before, after = (scorer.evaluation(images) for scorer in self._boxes)
        old, new, margin = before.mean_ap(), after.mean_ap(), margin_of_change(before, after)
        change = None if old is None or new is None else new - old
        return Change(
            metric="mAP",
            a=old,
            b=new,
            change=change,
            interval=None
            if change is None or margin is None
            else (change - margin, change + margin),
            rows=len(images),
            failed=tuple(sum(bool(one.rows[i]["error"]) for i in images) for one in self._boxes),
            method=self._boxes[1].method(after),
        )


def _apart(old: object, new: object) -> dict[str, str]:
    """Both as text, from a little before where they first differ."""
    a, b = as_text(old) or "", as_text(new) or ""
    same = sum(1 for _ in takewhile(bool, map(str.__eq__, a, b)))
    start = max(same - 150, 0)
    return {
        name: "…" * bool(start) + clipped(text[start:], 300) for name, text in (("a", a), ("b", b))
    }


def _side(landed: OutputReader) -> Side:
    summary, speed = landed.summary, landed.output.speed()
    return Side(
        output=landed.name,
        model=landed.model,
        rows=summary.rows,
        failed=summary.failed,
        rows_per_second=speed,
    )


def _note_failures(examples: list[dict[str, str]], pairs: pa.Table, side: str) -> None:
    for row in pairs.slice(0, _EXAMPLES - len(examples)).to_pylist():
        cause, message = row[side + "error"], clipped(row[side + "error_message"], 300)
        examples.append({"id": clipped(row["id"], 200), "error": cause, "error_message": message})
