"""Reads boxes out of the replies that detection servers give."""

from typing import Any, NamedTuple

from shardwork.inference.columns import as_text
from shardwork.inference.endpoints.config import Column
from shardwork.inference.endpoints.responses import layers, number, search

Size = tuple[int, int]

_CORNER_KEYS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("x1", "y1", "x2", "y2"),
)
_SIZE_KEYS = ("x", "y", "width", "height")
_JUMPSTART = Column(boxes="normalized_boxes", scores="scores", labels="classes", normalized=True)


class _Found(NamedTuple):
    rows: list[tuple[Any, Any, Any]]
    """Label, score and box, as the server gave them."""
    normalized: bool = False
    names: Any = None


def read(given: Column | None, answer: Any, sent: Size, full: Size) -> list[dict[str, Any]] | None:
    """Boxes in pixels of the `full` photo, for one that was `sent` at another size."""
    given = given or Column()
    if path := given.path or given.boxes:
        if (value := search(path, answer, "detections", given.optional)) is None:
            return None
        found = _parallel(given, answer) if given.boxes else _objects(given, value) or _rows(value)
    else:
        found = next(filter(None, (_well_known(given, layer) for layer in layers(answer))), None)
    if not found:
        raise ValueError(
            "The reply has no list of objects with a label, a score and a box. "
            "Set response.detections."
        )
    names = given.names or found.names
    names = search(given.names, answer, "detections") if isinstance(given.names, str) else names
    normalized = found.normalized if given.normalized is None else given.normalized
    scales = [whole / (1 if normalized else part) for whole, part in zip(full, sent, strict=True)]
    return [
        {
            "label": _label(label, names),
            "score": None if score is None else number(score, "score"),
            "box": [a * b for a, b in zip(_corners(box, given.format), scales * 2, strict=True)],
        }
        for label, score, box in found.rows
    ]


def _well_known(given: Column, layer: Any) -> _Found | None:
    if not isinstance(layer, dict):
        return _objects(given, layer)
    if "normalized_boxes" in layer:
        return _parallel(_JUMPSTART, layer)._replace(normalized=True, names=layer.get("labels"))
    if "prediction" in layer:
        return _objects(given, layer["prediction"]) or _rows(layer["prediction"])
    return _objects(given, layer.get("detections"))


def _objects(given: Column, value: Any) -> _Found | None:
    if not (isinstance(value, list) and all(isinstance(one, dict) for one in value)):
        return None
    # Half of those who write `bbox` mean a corner and a size by it.
    box = "bbox" if given.format and value and "box" not in value[0] else "box"
    rows = [(one.get("label"), one.get("score"), one.get(box)) for one in value]
    needed = slice(2 if given.optional else 0, 3)
    return None if any(None in row[needed] for row in rows) else _Found(rows)


def _rows(value: Any) -> _Found | None:
    """SageMaker's built-in algorithm: class, score and scaled corners, padded with class -1."""

    def fits(row: Any) -> bool:
        six = isinstance(row, list) and len(row) == 6 and all(type(n) in (int, float) for n in row)
        return six and row[0] % 1 == 0 and row[1] <= 1 and all(-2 < n < 2 for n in row[1:])

    if not (isinstance(value, list) and all(map(fits, value))):
        return None
    return _Found([(row[0], row[1], row[2:]) for row in value if row[0] >= 0], normalized=True)


def _parallel(paths: Column, answer: Any) -> _Found:
    assert paths.boxes
    boxes = search(paths.boxes, answer, "detections")
    if not isinstance(boxes, list):
        raise ValueError(f"The reply's {paths.boxes} is not a list.")
    beside = []
    for path in (paths.labels, paths.scores):
        values = search(path, answer, "detections") if path else [None] * len(boxes)
        if not isinstance(values, list) or len(values) != len(boxes):
            raise ValueError(f"The reply's {path} is not a list as long as its {paths.boxes}.")
        beside.append(values)
    return _Found(list(zip(*beside, boxes, strict=True)))


def _label(label: Any, names: Any) -> str | None:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    if names is None or type(label) is not int:
        return as_text(label)
    if isinstance(names, dict) and str(label) in names:
        return as_text(names[str(label)])
    if not (isinstance(names, list) and 0 <= label < len(names)):
        raise ValueError(f"The reply has the class {label}, for which there is no name.")
    return as_text(names[label])


def _corners(box: Any, format: str | None) -> tuple[float, float, float, float]:
    if isinstance(box, dict) and format in ("xywh", "cxcywh") and box.keys() >= set(_SIZE_KEYS):
        box = [box[key] for key in _SIZE_KEYS]
    elif isinstance(box, dict):
        keys = next((keys for keys in _CORNER_KEYS if box.keys() >= set(keys)), ())
        box, format = [box[key] for key in keys], None
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError("A box in the reply is not four numbers, or xmin, ymin, xmax and ymax.")
    a, b, c, d = (number(value, "box") for value in box)
    left, top, right, bottom = {
        "xywh": (a, b, a + c, b + d),
        "cxcywh": (a - c / 2, b - d / 2, a + c / 2, b + d / 2),
        "yxyx": (b, a, d, c),
        "xxyy": (a, c, b, d),
    }.get(format or "", (a, b, c, d))
    if right < left or bottom < top:
        raise ValueError(
            "A box in the reply ends before it begins. Set response.detections.format."
        )
    return left, top, right, bottom
