"""`report` and `compare`: their scores beside the libraries' own, and their pages in Chromium."""

import io
import json
import os
from pathlib import Path

import jiwer
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from selenium import webdriver
from selenium.webdriver.common.by import By

from shardwork.connectors.errors import SetupError
from shardwork.jobs.commands.compare.compare import compare
from shardwork.jobs.commands.export.export import export
from shardwork.jobs.commands.report.charts import Distributions
from shardwork.jobs.commands.report.report import report
from shardwork.jobs.commands.review.registry import reviewer_for
from shardwork.jobs.commands.review.reviewer import Measure, Reviewer
from shardwork.jobs.commands.scoring.wer import RatioEstimator
from shardwork.jobs.output.database import DatabaseLimits, TempDatabase
from tests.support.harness import changed, cli, echo_job, numbered, put, run, wait_for
from tests.support.outputs import detections, photo, transcripts
from tests.support.servers import require

REFERENCES = ["Hello, world!", "it's a fine day", "", "one two three", "Ça va?", None, "a b c d"]
HYPOTHESES = ["hello world", "its a fun day today", "um", "raise", "ca va", "unscored", "a d"]
PLAIN = jiwer.Compose([jiwer.ToLowerCase(), jiwer.RemovePunctuation(), jiwer.wer_default])
MARKUP = (
    '<img src=//127.0.0.1:9/x onerror="document.title=1"></td><script>document.title=1</script>'
)


def reported(output, to=None, reference=None, by=None, raw=False):
    return report(str(output), to=to and str(to), reference=reference, by=by, raw=raw)


def compared(a, b, reference=None, to=None, **options):
    return compare(str(a), str(b), reference=reference, to=to and str(to), **options)


def wer(rows, hypotheses=HYPOTHESES, transform=PLAIN):
    texts = [REFERENCES[n] for n in rows], [hypotheses[n].replace("raise", "") for n in rows]
    return jiwer.wer(*texts, transform, transform)


def mean_ap(tmp_path, output, images=range(1, 10)):
    export(output, f"{tmp_path}/found.json", reference=f"{tmp_path}/truth.json", overwrite=True)
    truth = COCO(tmp_path / "truth.json")
    scoring = COCOeval(truth, truth.loadRes(f"{tmp_path}/found.json"), "bbox")
    scoring.params.imgIds = list(images)
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    return pytest.approx(scoring.stats[0])


def test_wer_is_jiwers_with_failed_rows_counted(tmp_path):
    output = transcripts(tmp_path, REFERENCES, HYPOTHESES)
    scored = reported(output, reference="text", by="speaker")["accuracy"]
    assert (scored["value"], scored["without_failed"]) == (
        wer([0, 1, 2, 3, 4, 6]),
        wer([0, 1, 2, 4, 6]),
    )
    assert (scored["rows"], scored["failed"], scored["unscored"]) == (6, 1, 1)
    assert {one["name"]: one["value"] for one in scored["groups"]} == {
        "0": wer([0, 2, 4, 6]),
        "1": wer([1, 3]),
    }
    raw = reported(output, reference="input_text", raw=True)["accuracy"]["value"]
    assert raw == wer([0, 1, 2, 3, 4, 6], transform=jiwer.wer_default) > scored["value"]
    with pytest.raises(SetupError, match="It has text, speaker"):
        reported(output, reference="txt")
    with pytest.raises(SetupError, match="inside the output"):
        reported(output, f"{output}/report.html")


def test_map_is_that_of_pycocotools(tmp_path):
    output, truth = detections(tmp_path, shift=15), f"{tmp_path}/truth.json"
    scored = reported(output, reference=truth, by="side")["accuracy"]
    assert 0 < scored["value"] == mean_ap(tmp_path, output)
    assert (scored["without_failed"], scored["failed"]) == (
        mean_ap(tmp_path, output, range(1, 9)),
        1,
    )
    assert {one["name"]: one["value"] for one in scored["groups"]}["1"] == mean_ap(
        tmp_path, output, [2, 4, 6, 8]
    )
    assert (
        reported(detections(tmp_path, "none", label="light"), reference=truth)["accuracy"]["value"]
        == 0
    )
    put(tmp_path / "in/other/001.jpg", photo((0, 0, 9, 9)))
    named = (
        (tmp_path / "truth.json")
        .read_text()
        .replace('"001.jpg', '"side=0/001.jpg')
        .replace("dark", " Dark")
    )
    more = reported(
        detections(tmp_path, "more", shift=15), reference=str(put(tmp_path / "t.json", named))
    )
    assert (more["accuracy"]["value"], more["accuracy"]["unscored"]) == (scored["value"], 1)
    (tmp_path / "in/other/001.jpg").unlink()
    with pytest.raises(SetupError, match="not a COCO annotations file"):
        reported(output, reference=f"{tmp_path}/found.json")

    better = detections(tmp_path, "better")
    result = compared(output, better, truth, tmp_path / "page.html")
    assert (result.accuracy.a, result.accuracy.b) == (scored["value"], mean_ap(tmp_path, better))
    assert 0 < result.accuracy.interval[0] < result.accuracy.change < result.accuracy.interval[1]
    assert (result.both_succeeded, result.agreeing, result.both_failed) == (8, 7, 1)


def test_two_transcriptions_side_by_side(tmp_path):
    later = ["Hello World.", "it's a fine day", "raise", "one two three", "ca va", "unscored", "x"]
    ids = ["same", "same", "c", "d", "e", "f", "g"]
    a, b = (
        transcripts(tmp_path, REFERENCES, HYPOTHESES, ids=ids),
        transcripts(tmp_path, REFERENCES, later, "later"),
    )
    result = compared(a, b, "text", limits=DatabaseLimits(batch_rows=2))
    rows = [0, 1, 2, 3, 4, 6]
    assert (result.joined, result.both_succeeded, result.agreeing) == (7, 5, 3)
    assert (result.fixed_examples[0]["id"], result.newly_failed_examples[0]["id"]) == ("d", "c")
    assert {row["id"] for row in result.largest_differences} == {"same", "g"}
    assert (result.accuracy.a, result.accuracy.b) == (wer(rows), wer(rows, later))
    assert (result.accuracy.failed, result.speedup > 0) == ((1, 1), True)
    assert (result.model_dump()["mended"], len(result.model_dump()["mended_examples"])) == (1, 1)
    printed = cli("compare", a, b, "--reference", "text").stdout
    assert "B fixed 1 row, and 1 newly failed" in printed


def test_records_that_only_one_side_has_and_an_unfinished_job(tmp_path):
    put(tmp_path / "in/a.jsonl", numbered(9, **{"raise": [1]}))
    job = echo_job(tmp_path, input__keep=["do"], limits__max_failure_rate=1)
    run(job)
    run(changed(job, output=f"{tmp_path}/b", backend__options__tag="new"), limit=6)
    result = compared(tmp_path / "out", tmp_path / "b", to=tmp_path / "page.html")
    assert (result.joined, result.a.only_here, result.agreeing, len(result.warnings)) == (
        6,
        3,
        0,
        1,
    )
    assert compared(tmp_path / "out", tmp_path / "out").agreement == 1
    made = json.loads(cli("report", tmp_path / "b", "--json").stdout)
    assert (made["rows"], made["pending"], made["distributions"]) == (6, 3, {"tag": {"new": 5}})
    assert "Not complete" in Path(made["report"]).read_text()
    assert run(changed(job, output=f"{tmp_path}/b", backend__options__tag="new")).complete


def test_the_interval_of_a_ratio_holds_the_truth_19_times_in_20():
    draw, held = np.random.default_rng(0), 0
    for _ in range(400):
        words, ratio = draw.integers(1, 40, 200), RatioEstimator()
        ratio.add(draw.binomial(words, draw.uniform(0, 0.2, 200)), words)
        held += ratio.interval[0] < 0.1 < ratio.interval[1]
    assert 368 <= held <= 392


def histogram(values, **options):
    with TempDatabase() as database:
        distributions = Distributions(database, len(values), **options)
        distributions.add([Measure("x", pa.array(values, pa.float64()))], len(values))
        (chart,) = distributions.charts()
    return chart


@pytest.mark.parametrize(
    "values", [[5], [0.5, 0.5], [1e300, -1e300], [None, 1, 2, 2], range(500_000)]
)
def test_a_histogram_holds_every_value(values):
    count = sum(value is not None for value in values)
    assert sum(bar.value for bar in histogram([*values, float("nan")]).bars) == count


def test_a_histogram_is_numpys():
    values = np.random.default_rng(0).lognormal(size=300_000)
    chart = histogram(values)
    low, high = np.quantile(values, [0.005, 0.995], method="nearest")
    counts, _ = np.histogram(values.clip(low, high), 20)
    assert [bar.value for bar in chart.bars] == counts.tolist()
    assert chart.caption == f"Median {np.median(values):.3g}, mean {values.mean():.3g}."
    assert histogram([3, 1, 1, 4]).bars == [("1", 2), ("2", 0), ("3", 1), ("4", 1)]


def test_too_many_values_are_sampled():
    chart = histogram(range(500_000), max_values=100_000)
    assert sum(bar.value for bar in chart.bars) == pytest.approx(500_000, rel=0.02)
    assert "from a sample" in chart.caption


def test_a_reviewer_is_chosen_by_the_columns_of_a_task():
    def preview(**row):
        columns = pa.Table.from_pylist([row]).schema
        return reviewer_for(columns).preview({"id": "a", **row}, columns.names)

    assert type(reviewer_for(pa.schema([("text", pa.string())]))) is Reviewer
    assert preview(kind="cat", score=0.123456) == {"id": "a", "kind": "cat", "score": "0.1235"}
    assert preview(label="cat", score=0.5) == {"id": "a", "label": "cat"}
    assert preview(text="hello", segments=[]) == {"id": "a", "text": "hello"}
    boxes = [{"label": label} for label in ("dog", "cat", "cat")]
    assert preview(width=1, detections=boxes) == {"id": "a", "detections": "cat (2), dog"}


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    options.binary_location = str(require("chromium"))
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync", "dev-shm-usage")
    flags = ["headless", "no-first-run", "host-resolver-rules=MAP * ~NOTFOUND"]
    flags += [f"disable-{feature}" for feature in quiet]
    if os.geteuid() == 0:
        flags.append("no-sandbox")
    for flag in flags:
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(str(require("chromedriver")))) as chrome:
        yield chrome


def opened(browser, page, width):
    """Open a page, and check that it makes no request and fits the window."""
    size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get_log("performance")
    browser.get(page.as_uri())
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requested = [
        e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"
    ]
    assert [url for url in requested if not url.startswith(("data:", "chrome"))] == [page.as_uri()]
    assert not [entry for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    return browser.find_element(By.TAG_NAME, "main")


@pytest.mark.parametrize("width", [1280, 360])
def test_clips_load_and_markup_stays_text(browser, tmp_path, width):
    ids = [f"id{n} {MARKUP}" for n in range(3)]
    a = transcripts(
        tmp_path, [MARKUP, "b", "c"], [f"said {MARKUP}", f"raise {MARKUP}", "c"], ids=ids
    )
    b = transcripts(tmp_path, ["", "", ""], ["other", "b", "c"], "b")
    reported(a, tmp_path / "report.html", "text", "text", raw=True)
    compared(a, b, "text", tmp_path / "compare.html")
    for name in ("compare.html", "report.html"):
        page = opened(browser, tmp_path / name, width)
        assert not browser.find_elements(By.CSS_SELECTOR, "img, script")
        assert all(text in page.text for text in (ids[0], ids[1], f"raise {MARKUP}"))
    assert f"said {MARKUP}" in page.text
    assert page.find_element(By.TAG_NAME, "ins").text == "said"
    clip = page.find_element(By.XPATH, "//article[contains(., 'id2')]/audio")
    assert 0.3 <= wait_for(lambda: clip.get_property("duration"), 20) < 0.5


@pytest.mark.parametrize("width", [1280, 360])
def test_boxes_sit_on_their_objects_also_in_rotated_photos(browser, tmp_path, width):
    reported(detections(tmp_path), tmp_path / "report.html")
    cards = opened(browser, tmp_path / "report.html", width).find_elements(
        By.CSS_SELECTOR, "#random article"
    )
    assert {card.text[:6] for card in cards} == {"side=0", "side=1"}
    for card in cards:
        image, box = (card.find_element(By.CSS_SELECTOR, name) for name in ("img", ".box"))
        at, frame = image.rect, box.rect
        browser.execute_script("arguments[0].remove(); arguments[1].scrollIntoView()", box, card)
        ys, xs = np.nonzero(
            np.asarray(Image.open(io.BytesIO(image.screenshot_as_png)).convert("L")) < 64
        )
        seen = [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]
        assert seen == pytest.approx(
            [frame["x"] - at["x"], frame["y"] - at["y"], frame["width"], frame["height"]], abs=2.5
        )


def test_endpoints_agree_by_their_columns_and_not_by_their_request_ids(tmp_path, http):
    put(tmp_path / "in/a.jsonl", numbered(3))
    for name in "ab":
        http.answer = lambda request, name=name: {
            "at": request.at,
            "y": 1 + (name + request.json["id"] == "b1") / 1e4,
        }
        run(
            http.job(
                tmp_path,
                output=f"{tmp_path}/{name}",
                backend__response={"y": {"path": "y", "type": "float64"}},
            )
        )
    result = compared(tmp_path / "a", tmp_path / "b", to=tmp_path / "page.html")
    assert (result.agreeing, result.largest_differences) == (
        2,
        [{"id": "1", "a": "1.0", "b": "1.0001"}],
    )
    with pytest.raises(SetupError, match="is not a page"):
        reported(tmp_path / "a", tmp_path / "in/a.jsonl")
