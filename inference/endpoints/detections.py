"""The parser of detections, in the response formats that common servers use."""

from typing import Any, NamedTuple

from shardwork.inference.columns import as_text
from shardwork.inference.endpoints.config import Column
from shardwork.inference.endpoints.responses import number, search, unwrap

Size = tuple[int, int]

_CORNER_KEYS = (
    ("xmin", "ymin", "xmax", "ymax"),
    ("x_min", "y_min", "x_max", "y_max"),
    ("x1", "y1", "x2", "y2"),
)
_SIZE_KEYS = ("x", "y", "width", "height")
_JUMPSTART = Column(boxes="normalized_boxes", scores="scores", labels="classes", normalized=True)


class _RawDetections(NamedTuple):
    """The detections in a response, as the server gave them."""

    rows: list[tuple[Any, Any, Any]]
    """The label, score and box of each."""
    normalized: bool = False
    names: Any = None


def read(
    column: Column | None, response: Any, sent: Size, full: Size
) -> list[dict[str, Any]] | None:
    """Return the detections in pixels of the `full` photo, which was `sent` at another size."""
    column = column or Column()
    if path := column.path or column.boxes:
        value = search(path, response, "detections", optional=column.optional)
        if value is None:
            return None
        if column.boxes:
            raw: _RawDetections | None = _from_parallel_arrays(column, response)
        else:
            raw = _from_objects(column, value) or _from_number_rows(value)
    else:
        candidates = (_from_known_format(column, value) for value in unwrap(response))
        raw = next(filter(None, candidates), None)
    if not raw:
        raise ValueError(
            "The reply has no list of objects with a label, a score and a box. "
            "Set response.detections."
        )
    names = column.names or raw.names
    if isinstance(column.names, str):
        names = search(column.names, response, "detections")
    normalized = raw.normalized if column.normalized is None else column.normalized
    width, height = (1, 1) if normalized else sent
    scales = [full[0] / width, full[1] / height] * 2
    return [
        {
            "label": _label(label, names),
            "score": None if score is None else number(score, "score"),
            "box": [a * b for a, b in zip(_corners(box, column.format), scales, strict=True)],
        }
        for label, score, box in raw.rows
    ]


def _from_known_format(column: Column, value: Any) -> _RawDetections | None:
    if not isinstance(value, dict):
        return _from_objects(column, value)
    if "normalized_boxes" in value:
        raw = _from_parallel_arrays(_JUMPSTART, value)
        return raw._replace(normalized=True, names=value.get("labels"))
    if "prediction" in value:
        return _from_objects(column, value["prediction"]) or _from_number_rows(value["prediction"])
    return _from_objects(column, value.get("detections"))


def _from_objects(column: Column, value: Any) -> _RawDetections | None:
    if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
        return None
    # `bbox` often means a corner and a size, so it is read only if the format is stated.
    box_key = "bbox" if column.format and value and "box" not in value[0] else "box"
    rows = [(item.get("label"), item.get("score"), item.get(box_key)) for item in value]
    for label, score, box in rows:
        if box is None or (not column.optional and None in (label, score)):
            return None
    return _RawDetections(rows)


def _from_number_rows(value: Any) -> _RawDetections | None:
    """Read SageMaker's built-in format: class, score and scaled corners, padded with class -1."""

    def is_valid(row: Any) -> bool:
        if not (isinstance(row, list) and len(row) == 6):
            return False
        if not all(type(n) in (int, float) for n in row):
            return False
        return row[0] % 1 == 0 and row[1] <= 1 and all(-2 < n < 2 for n in row[1:])

    if not (isinstance(value, list) and all(map(is_valid, value))):
        return None
    rows = [(row[0], row[1], row[2:]) for row in value if row[0] >= 0]
    return _RawDetections(rows, normalized=True)


def _from_parallel_arrays(column: Column, response: Any) -> _RawDetections:
    assert column.boxes
    boxes = search(column.boxes, response, "detections")
    if not isinstance(boxes, list):
        raise ValueError(f"The reply's {column.boxes} is not a list.")

    def array(path: str | None) -> list[Any]:
        values = search(path, response, "detections") if path else [None] * len(boxes)
        if not isinstance(values, list) or len(values) != len(boxes):
            raise ValueError(f"The reply's {path} is not a list as long as its {column.boxes}.")
        return values

    return _RawDetections(list(zip(array(column.labels), array(column.scores), boxes, strict=True)))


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
    """Convert a box in any `format` to its left, top, right and bottom."""
    if isinstance(box, dict) and format in ("xywh", "cxcywh") and box.keys() >= set(_SIZE_KEYS):
        box = [box[key] for key in _SIZE_KEYS]
    elif isinstance(box, dict):
        keys = next((keys for keys in _CORNER_KEYS if box.keys() >= set(keys)), ())
        box = [box[key] for key in keys]
        format = "xyxy"
    if not isinstance(box, list) or len(box) != 4:
        raise ValueError("A box in the reply is not four numbers, or xmin, ymin, xmax and ymax.")
    a, b, c, d = (number(value, "box") for value in box)
    match format:
        case "xywh":
            left, top, right, bottom = a, b, a + c, b + d
        case "cxcywh":
            left, top, right, bottom = a - c / 2, b - d / 2, a + c / 2, b + d / 2
        case "yxyx":
            top, left, bottom, right = a, b, c, d
        case "xxyy":
            left, right, top, bottom = a, b, c, d
        case _:
            left, top, right, bottom = a, b, c, d
    if right < left or bottom < top:
        raise ValueError(
            "A box in the reply ends before it begins. Set response.detections.format."
        )
    return left, top, right, bottom
