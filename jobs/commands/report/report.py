"""Gathers a report in one pass over an output."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from shardwork.jobs.commands.report.charts import Bar, Categories, Least, Numbers, floats
from shardwork.jobs.commands.review.cards import card, clipped
from shardwork.jobs.commands.review.pages import REPORT, number, page_destination, write_page
from shardwork.jobs.commands.scoring import accuracy
from shardwork.jobs.commands.scoring.accuracy import SHOWN_ROWS
from shardwork.jobs.output.reader import OutputReader
from shardwork.jobs.output.schema import COMMON, kept_column

_EXAMPLES = 5
_MOST_CHARTS = 12
_TIME_BINS = 40
_SCORES = ("confidence", "score", "probability")


class Chart(NamedTuple):
    title: str
    caption: str
    bars: list[Bar]
    is_histogram: bool


def report(
    location: str, to: str | None, reference: str | None, by: str | None, raw: bool, media: bool
) -> dict[str, Any]:
    landed = OutputReader(location)
    place = page_destination(to or landed.output.own(REPORT), landed)
    scorer, survey = accuracy.scorer(landed, reference, by, raw), _Survey(landed)
    kept = list(map(kept_column, landed.kept)) if landed.task == "predict" else []
    answers = [name for name in landed.answers if name != "segments" or landed.task == "predict"]
    for table in landed.tables(
        [*COMMON.names, *kept, *answers, *(scorer.columns if scorer else ())]
    ):
        survey.add(table)
        if scorer:
            scorer.add(table)
    try:
        scored, worst = scorer.finish() if scorer else (None, [])
    except accuracy.NoMatch:
        if landed.summary.complete:
            raise
        scored, worst = None, []
    shown = {"worst": worst, "doubtful": survey.doubtful.rows, "random": survey.random.rows}
    cards = {name: [card(landed, row, media) for row in rows] for name, rows in shown.items()}
    causes = dict(survey.causes.most_common())
    counts = {"rows": survey.rows, "failed": survey.causes.total(), "causes": causes}
    counts["succeeded"] = survey.rows - survey.causes.total()
    summary, charts = landed.summary.model_copy(update=counts), survey.charts()
    page = write_page(
        "report.html",
        place,
        landed=landed,
        summary=summary,
        speed=landed.output.speed(),
        audio_seconds=survey.audio_seconds,
        throughput=survey.throughput(),
        examples=survey.examples,
        charts=charts,
        accuracy=scored,
        cards=cards,
    )
    told = ("output", "rows", "succeeded", "failed", "causes", "pending", "complete", "running")
    return {
        "report": page,
        **summary.model_dump(include=set(told)),
        "accuracy": scored and scored.model_dump(),
        "distributions": {chart.title: dict(chart.bars) for chart in charts},
    }


class _Survey:
    def __init__(self, landed: OutputReader) -> None:
        self._landed, self._draw = landed, np.random.default_rng(0)
        self.rows, self.causes, self._times = 0, Counter[str](), Counter[int]()
        self.examples: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.random, self.doubtful = Least(SHOWN_ROWS), Least(SHOWN_ROWS)
        self._sketches: dict[str, Numbers | Categories] = {}

    def add(self, table: pa.Table) -> None:
        self.rows += len(table)
        for one in pc.value_counts(table["processed_at"].cast(pa.int64())).to_pylist():
            self._times[one["values"] // 1_000_000] += one["counts"]
        for one in pc.value_counts(table["error"].drop_null()).to_pylist():
            cause = one["values"]
            self.causes[cause] += one["counts"]
            if room := _EXAMPLES - len(self.examples[cause]):
                rows = table.filter(pc.equal(table["error"], cause)).slice(0, room).to_pylist()
                self.examples[cause] += [
                    (clipped(r["id"], 200), clipped(r["error_message"])) for r in rows
                ]
        if not (good := table.filter(pc.is_null(table["error"]))):
            return
        self.random.add(good, self._draw.random(len(good)))
        if (doubt := self._certainty(good)) is not None:
            self.doubtful.add(good, doubt)
        for title, column in self._measures(good).items():
            if title not in self._sketches:
                is_number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
                span = (0, 1) if title in ("Confidence", "Scores") else None
                self._sketches[title] = Numbers(span) if is_number else Categories()
            self._sketches[title].add(column)

    @property
    def audio_seconds(self) -> float:
        lengths = self._sketches.get("Length, in seconds")
        return lengths.total if isinstance(lengths, Numbers) else 0

    def charts(self) -> list[Chart]:
        charts = []
        for title, sketch in self._sketches.items():
            if isinstance(sketch, Numbers) and sketch.count:
                caption = (
                    f"Median {number(sketch.median)}, mean {number(sketch.total / sketch.count)}."
                )
                caption += " The bars are from a sample." * (sketch.share < 1)
                charts.append(Chart(title, caption, sketch.bars(), True))
            elif isinstance(sketch, Categories) and (counts := sketch.counts):
                # Where nearly every value differs, a column is text, and not a label.
                repeats = len(counts) <= max(counts.total() // 2, 1)
                if repeats or title in ("Language", "Labels"):
                    charts.append(Chart(title, "", sketch.bars(), False))
        return charts[:_MOST_CHARTS]

    def throughput(self) -> Chart | None:
        if len(self._times) < 2:
            return None
        first, last = min(self._times), max(self._times)
        step = (last - first) // min(_TIME_BINS, max(len(self._times) // 2, 2)) + 1
        counts = Counter[int]()
        for second, rows in self._times.items():
            counts[(second - first) // step] += rows
        form = "%H:%M:%S" if last - first < 86_400 else "%b %d, %H:%M"
        bars = [
            Bar(datetime.fromtimestamp(first + at * step, UTC).strftime(form), counts[at] / step)
            for at in range(max(counts) + 1)
        ]
        day = datetime.fromtimestamp(first, UTC).date()
        return Chart(
            "Rows a second", f"By when their parts were made, from {day}, in UTC.", bars, True
        )

    def _measures(self, good: pa.Table) -> dict[str, Any]:
        measures, own = {}, set[str]()
        if self._landed.task == "transcribe":
            own = {"text", "raw_text", "language", "duration", "confidence", "segments"}
            measures = {
                "Length, in seconds": good["duration"],
                "Confidence": good["confidence"],
                "Language": good["language"],
                "Length, in characters": pc.utf8_length(good["text"]),
            }
        elif self._landed.task == "detect":
            own, found = {"width", "height", "detections"}, pc.list_flatten(good["detections"])
            measures = {
                "Labels": pc.struct_field(found, "label"),
                "Scores": pc.struct_field(found, "score"),
                "Boxes in an image": pc.list_value_length(good["detections"]),
                "Megapixels": pa.array(floats(good["width"]) * floats(good["height"]) / 1e6),
            }
        for name in self._landed.answers:
            column = good[name] if name not in own else None
            if column is not None and pa.types.is_list(column.type):
                column = pc.list_flatten(column)
            if column is not None and _can_be_charted(column.type):
                measures.setdefault(name, column)
        return measures

    def _certainty(self, good: pa.Table) -> npt.NDArray[np.float64] | None:
        """For detections, their mean score."""
        if self._landed.task == "detect":
            scores = floats(pc.struct_field(pc.list_flatten(good["detections"]), "score"))
            rows = pc.list_parent_indices(good["detections"].combine_chunks()).to_numpy()
            with np.errstate(invalid="ignore"):
                return np.bincount(rows, scores, len(good)) / np.bincount(rows, minlength=len(good))
        for name in _SCORES:
            if name in self._landed.answers and pa.types.is_floating(good[name].type):
                return floats(good[name])
        return None


def _can_be_charted(type: pa.DataType) -> bool:
    kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_string, pa.types.is_boolean)
    return any(is_kind(type) for is_kind in kinds)
