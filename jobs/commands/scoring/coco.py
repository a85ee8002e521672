"""A COCO annotations file: which image a row is, and how its boxes score, by pycocotools."""

import copy
import io
import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pydantic import BaseModel, ValidationError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError, describe
from shardwork.connectors.stores.client import Stores

Detections = Sequence[dict[str, Any]] | None

_JACKKNIFE_GROUPS = 20
# The names of COCO's categories by number, from 1. A dash is a number that is not used.
_CATEGORIES = (
    "person,bicycle,car,motorcycle,airplane,bus,train,truck,boat,traffic light,fire hydrant,-,"
    "stop sign,parking meter,bench,bird,cat,dog,horse,sheep,cow,elephant,bear,zebra,giraffe,-,"
    "backpack,umbrella,-,-,handbag,tie,suitcase,frisbee,skis,snowboard,sports ball,kite,"
    "baseball bat,baseball glove,skateboard,surfboard,tennis racket,bottle,-,wine glass,cup,fork,"
    "knife,spoon,bowl,banana,apple,sandwich,orange,broccoli,carrot,hot dog,pizza,donut,cake,chair,"
    "couch,potted plant,bed,-,dining table,-,-,toilet,-,tv,laptop,mouse,remote,keyboard,cell phone,"
    "microwave,oven,toaster,sink,refrigerator,-,book,clock,vase,scissors,teddy bear,hair drier,"
    "toothbrush"
)
CATEGORIES = {name: id for id, name in enumerate(_CATEGORIES.split(","), 1) if name != "-"}


class _Entry(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    pass


class _Image(_Entry):
    id: int | str
    file_name: str


class _Category(_Entry):
    id: int | str
    name: str


class _Object(_Entry):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool = False


class _File(_Entry):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Object] = []


class Annotations:
    def __init__(self, location: str) -> None:
        full, self.name = uris.absolute(location), uris.redact(location)
        try:
            stored = _File.model_validate(
                json.loads(Stores().with_credentials(full).read(uris.redact(full)))
            )
        except StoreError as error:
            raise SetupError(f"--reference: for detections it is a COCO file. {error}") from error
        except (ValueError, RecursionError) as error:
            reason = describe(error)
            if isinstance(error, ValidationError):
                first = error.errors()[0]
                reason = f"{'.'.join(map(str, first['loc'])) or 'The file'}: {first['msg']}."
            raise SetupError(
                f"--reference: {self.name} is no COCO annotations file. {reason}"
            ) from error
        self._ids = {str(image.id): image.id for image in stored.images}
        categories = {str(one.id): one.id for one in stored.categories}
        # The scorer takes an id of 0 for none.
        objects = [
            {
                "id": number,
                "image_id": self._ids.get(str(one.image_id)),
                "category_id": categories.get(str(one.category_id)),
                "bbox": list(one.bbox),
                "area": one.bbox[2] * one.bbox[3] if one.area is None else one.area,
                "iscrowd": int(one.iscrowd),
            }
            for number, one in enumerate(stored.annotations, 1)
        ]
        self.dataset = {
            "info": {},
            **stored.model_dump(include={"images", "categories"}),
            "annotations": objects,
        }
        # Some tools add a category that nothing has, with the name of a real one.
        used = Counter(one["category_id"] for one in objects)
        by_use = sorted(stored.categories, key=lambda one: used[one.id])
        self._labels = {_plain(one.name): one.id for one in by_use}
        self._names = {
            one.file_name.replace("\\", "/").removeprefix("./"): one.id for one in stored.images
        }
        self._ends: dict[str, set[Any]] = defaultdict(set)
        for name, id in self._names.items():
            for ending in _endings(name):
                self._ends[ending].add(id)

    def category(self, label: str | None) -> Any:
        return self._labels.get(_plain(label or ""))

    def image_of(self, id: str, source: str) -> Any:
        """The one whose name ends the row's path, or ends with the row's id, or has that id."""
        for ending in (*_endings(source), *_endings(id)):
            if ending in self._names:
                return self._names[ending]
        found = self._ends.get(id, ())
        return next(iter(found)) if len(found) == 1 else self._ids.get(id)


def result(image: Any, category: int, detection: dict[str, Any]) -> dict[str, Any]:
    left, top, right, bottom = detection["box"]
    score = 1.0 if detection["score"] is None else detection["score"]
    box = [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": category, "bbox": box, "score": score}


class Evaluation:
    """Of the images in `found`. Those with None have failed, and count as having no boxes."""

    def __init__(self, annotations: Annotations, found: dict[Any, Detections]) -> None:
        boxes = [(image, one) for image, some in found.items() for one in some or ()]
        labels = {one["label"]: annotations.category(one["label"]) for _, one in boxes}
        self.unknown_labels = sorted(label or "(none)" for label in labels if labels[label] is None)
        results = [
            result(i, labels[one["label"]], one)
            for i, one in boxes
            if labels[one["label"]] is not None
        ]
        truth = COCO()
        truth.dataset = annotations.dataset
        with redirect_stdout(io.StringIO()):
            truth.createIndex()
            self._scoring = COCOeval(truth, truth.loadRes(results) if results else COCO(), "bbox")
            params = self._scoring.params
            params.imgIds, params.maxDets = list(found), [100]
            params.areaRng, params.areaRngLbl = params.areaRng[:1], params.areaRngLbl[:1]
            self._scoring.evaluate()
        self.images = list(found)
        self.truth = truth

    def mean_ap(self, images: Collection[Any] | None = None) -> float | None:
        """At IoU 0.5 to 0.95. None where these images have no annotated object."""
        scoring, chosen = copy.copy(self._scoring), set(self.images if images is None else images)
        scoring.evalImgs = [e if e and e["image_id"] in chosen else None for e in scoring.evalImgs]
        with redirect_stdout(io.StringIO()):
            scoring.accumulate()
        precision = scoring.eval["precision"]
        return float(precision[precision > -1].mean()) if (precision > -1).any() else None

    def mistakes(self) -> dict[Any, tuple[int, int]]:
        """For each image, the objects missed and the boxes that match none, at IoU 0.5."""
        counts: dict[Any, tuple[int, int]] = defaultdict(lambda: (0, 0))
        for one in filter(None, self._scoring.evalImgs):
            missed = ((one["gtMatches"][0] == 0) & (one["gtIgnore"] == 0)).sum()
            wrong = ((one["dtMatches"][0] == 0) & ~one["dtIgnore"][0].astype(bool)).sum()
            before = counts[one["image_id"]]
            counts[one["image_id"]] = before[0] + int(missed), before[1] + int(wrong)
        return counts

    def objects(self, image: Any) -> list[dict[str, Any]]:
        found = (one for one in self.truth.imgToAnns[image] if not one["iscrowd"])
        boxes = (one["bbox"] for one in found)
        return [{"box": [x, y, x + width, y + height]} for x, y, width, height in boxes]


def margin_of_change(before: Evaluation, after: Evaluation) -> float | None:
    """Half of a 95% interval, by a jackknife that leaves out one group of images at a time."""
    count = min(_JACKKNIFE_GROUPS, len(images := sorted(before.images, key=str)))
    kept = ([one for at, one in enumerate(images) if at % count != group] for group in range(count))
    pairs = [(before.mean_ap(some), after.mean_ap(some)) for some in kept]
    changes = [new - old for old, new in pairs if old is not None and new is not None]
    if count < 5 or len(changes) < count:
        return None
    # Student's t, to within 2% from 4 degrees of freedom on.
    return float((1.96 + 2.4 / (count - 2)) * np.sqrt((count - 1) * np.var(changes)))


def _endings(path: str) -> Iterator[str]:
    names = path.split("/")
    return ("/".join(names[start:]) for start in range(len(names)))


def _plain(label: str) -> str:
    return label.strip().casefold()
