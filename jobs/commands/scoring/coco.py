"""The COCO formats: annotations files, category ids and result entries."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, ValidationError

from shardwork.connectors import uris
from shardwork.connectors.errors import SetupError, StoreError, describe
from shardwork.connectors.stores.client import Stores

CocoId = int | str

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


class _CocoModel(BaseModel, allow_inf_nan=False, coerce_numbers_to_str=True):
    """The validation settings for all parts of an annotations file."""


class _CocoImage(_CocoModel):
    """An entry of `images`."""

    id: CocoId
    file_name: str


class _CocoCategory(_CocoModel):
    """An entry of `categories`."""

    id: CocoId
    name: str


class _CocoObject(_CocoModel):
    """An entry of `annotations`."""

    image_id: CocoId
    category_id: CocoId
    bbox: tuple[float, float, float, float]
    area: float | None = None
    iscrowd: bool = False


class _CocoFile(_CocoModel):
    """The parts of an annotations file that scoring needs."""

    images: list[_CocoImage]
    categories: list[_CocoCategory]
    annotations: list[_CocoObject] = []


class CocoAnnotations:
    """An annotations file, indexed to match rows to its images and labels to its categories."""

    def __init__(self, location: str) -> None:
        self.name = uris.redact(location)
        file = _read_file(location)
        self._image_by_id = {str(image.id): image.id for image in file.images}
        category_by_id = {str(category.id): category.id for category in file.categories}
        # Numbered from 1, since pycocotools takes an id of 0 for no match.
        objects = [
            {
                "id": number,
                "image_id": self._image_by_id.get(str(entry.image_id)),
                "category_id": category_by_id.get(str(entry.category_id)),
                "bbox": list(entry.bbox),
                "area": entry.bbox[2] * entry.bbox[3] if entry.area is None else entry.area,
                "iscrowd": int(entry.iscrowd),
            }
            for number, entry in enumerate(file.annotations, 1)
        ]
        self.dataset = {
            "info": {},
            **file.model_dump(include={"images", "categories"}),
            "annotations": objects,
        }
        # Some tools add an unused category with the name of a real one. The most used one wins.
        uses = Counter(entry["category_id"] for entry in objects)
        by_use = sorted(file.categories, key=lambda category: uses[category.id])
        self._category_by_label = {_normalized(category.name): category.id for category in by_use}
        self._image_by_path = {
            image.file_name.replace("\\", "/").removeprefix("./"): image.id for image in file.images
        }
        self._images_by_suffix: dict[str, set[CocoId]] = defaultdict(set)
        for path, image_id in self._image_by_path.items():
            for suffix in _path_suffixes(path):
                self._images_by_suffix[suffix].add(image_id)

    def category(self, label: str | None) -> CocoId | None:
        """The category with this name, in any case."""
        return self._category_by_label.get(_normalized(label or ""))

    def image_of(self, id: str, source: str) -> CocoId | None:
        """The image whose name ends the row's path, or ends with its id, or that has its id."""
        for suffix in (*_path_suffixes(source), *_path_suffixes(id)):
            if suffix in self._image_by_path:
                return self._image_by_path[suffix]
        candidates = self._images_by_suffix.get(id, ())
        if len(candidates) == 1:
            return next(iter(candidates))
        return self._image_by_id.get(id)


def result_entry(image: CocoId, category: CocoId, detection: dict[str, Any]) -> dict[str, Any]:
    """A detection as an entry of a COCO results file."""
    left, top, right, bottom = detection["box"]
    score = 1.0 if detection["score"] is None else detection["score"]
    box = [left, top, right - left, bottom - top]
    return {"image_id": image, "category_id": category, "bbox": box, "score": score}


def _read_file(location: str) -> _CocoFile:
    uri = uris.absolute(location)
    try:
        data = Stores().with_credentials(uri).read(uris.redact(uri))
        return _CocoFile.model_validate(json.loads(data))
    except StoreError as error:
        raise SetupError(f"--reference: for detections it is a COCO file. {error}") from error
    except (ValueError, RecursionError) as error:
        reason = describe(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            reason = f"{'.'.join(map(str, first['loc'])) or 'The file'}: {first['msg']}."
        raise SetupError(
            f"--reference: {uris.redact(location)} is not a COCO annotations file. {reason}"
        ) from error


def _path_suffixes(path: str) -> Iterator[str]:
    """For `a/b/c`: `a/b/c`, `b/c` and `c`."""
    names = path.split("/")
    return ("/".join(names[start:]) for start in range(len(names)))


def _normalized(label: str) -> str:
    return label.strip().casefold()
