"""Brings an image's values to 8-bit RGB, so that what it shows can be seen."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_GDAL_NODATA = 42113
# An image whose bulk spans less of its scale is stretched.
_MIN_SHARE_OF_SCALE = 1 / 8
_MIN_VISIBLE_LEVELS = 16
_MAX_SAMPLED_VALUES = 1 << 20
# The share of the values at either end that may be hot pixels.
_TAIL = 0.002
# The largest floats are marks for missing data.
_MAX_LEVEL = 1e30


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB. Transparent parts are white, or black where all else is white."""
    if image.mode.startswith(("I", "F")):
        image = _gray_to_eight_bit(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    alpha = layer.getchannel("A")
    faintest, strongest = np.array(alpha.getextrema()).tolist()
    if not strongest:
        # Many programs fill an alpha channel that they do not use with zeros.
        return layer.convert("RGB")
    if strongest < _MIN_VISIBLE_LEVELS:
        alpha = alpha.point(lambda value: value * 255 // strongest)
    for background in ("white", "black"):
        flat = Image.new("RGB", image.size, background)
        flat.paste(layer, mask=alpha)
        if faintest == strongest or not _is_faint(flat, _MIN_VISIBLE_LEVELS):
            break
    return flat


def _is_faint(image: Image.Image, levels: int) -> bool:
    """Whether each channel spans fewer than so many levels."""
    return bool((np.diff(np.array(image.getextrema())) < levels).all())


def is_mostly_faint(image: Image.Image, levels: int) -> bool:
    """Whether each colour spans fewer than so many levels, but for a few hot pixels."""
    shares = np.reshape(image.histogram(), (-1, 256))[:3].cumsum(1) / (image.width * image.height)
    return bool((((shares > _TAIL) & (shares < 1 - _TAIL)).sum(1) < levels).all())


def eight_bit(values: NDArray[Any], no_data: float | None = None) -> NDArray[np.uint8]:
    """Rescale values of a higher depth, in gray or colour. Those that are no data become black."""
    levels = values.astype(np.float32)
    is_valid = np.abs(levels) < _MAX_LEVEL
    if no_data is not None:
        is_valid &= levels != np.float32(no_data)
    if not is_valid.any():
        return np.zeros(values.shape, np.uint8)
    low, high = _scale(levels[is_valid], is_float=values.dtype.kind == "f")
    levels[~is_valid] = low
    scaled = (levels.clip(low, high) / 2 - low / 2) * np.float32(510 / (high - low or 1))
    return np.asarray(scaled.round(), np.uint8)


def _scale(values: NDArray[np.float32], *, is_float: bool) -> tuple[float, float]:
    """The values that become black and white."""
    least, most = float(values.min()), float(values.max())
    low, high = min(least, 0), most
    if not is_float:
        # Cameras keep 10, 12 or 14 bits in a 16-bit file.
        high = next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if most < 2**bits), most)
    # The extremes may be a mark for missing data, or hot pixels.
    sample = values[:: len(values) // _MAX_SAMPLED_VALUES + 1]
    inner = sample[(sample > least) & (sample < most)].astype(np.float64)
    bulk = np.quantile(inner, [_TAIL, 1 - _TAIL]).tolist() if len(inner) else [0, 0]
    if bulk[0] == bulk[1]:
        bulk = [least, most]
    is_narrow = 0 < bulk[1] - bulk[0] < _MIN_SHARE_OF_SCALE * (high - low)
    return (bulk[0], bulk[1]) if is_narrow else (low, high)


def _gray_to_eight_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip it to white."""
    values, no_data = np.asarray(image), None
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        no_data = float(vars(image)["tag_v2"][_GDAL_NODATA])
    gray = eight_bit(values, no_data)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)
