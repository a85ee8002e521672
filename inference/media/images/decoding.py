"""Image decoding: a media file to upright 8-bit RGB pixels."""

import warnings
from contextlib import suppress

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.media.images.formats import PILLOW_FORMATS
from shardwork.inference.media.images.picture import DecodedImage

MAX_BYTES = 1 << 30

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Editors leave megabytes of history in a PNG, and Pillow would refuse the file for it.
PngImagePlugin.MAX_TEXT_CHUNK = 64 << 20
pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def decode(media: Media, max_pixels: int, min_side: int | None = None) -> DecodedImage:
    """Decode the file's first frame or page.

    With `min_side`, a large JPEG is decoded at a reduced scale, with no side below that length.
    """
    too_large = f"The image has more pixels than limits.max_image_pixels ({max_pixels:,})."
    Image.MAX_IMAGE_PIXELS = max_pixels
    with media.open() as file, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", Image.DecompressionBombWarning)
        if file.seek(0, 2) > MAX_BYTES:
            raise RowError("too_large", f"The image file is over {MAX_BYTES >> 30} GiB.")
        file.seek(0)
        head = file.read(16)
        if not head:
            raise RowError("corrupt", "The file is empty.")
        try:
            return _load_upright(Image.open(file, formats=PILLOW_FORMATS), min_side)
        except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
            raise RowError("too_large", too_large) from error
        except UnidentifiedImageError as error:
            message = f"Not an image that can be decoded. It starts with {head!r}."
            raise RowError("corrupt", message) from error
        except OSError as error:
            raise RowError("corrupt", f"The image is damaged or truncated: {error}") from error


def upright_format(media: Media) -> str | None:
    """Return the format of a decodable file, or None if it needs an EXIF rotation or flip."""
    with media.open() as file, warnings.catch_warnings(action="ignore"):
        image = Image.open(file, formats=PILLOW_FORMATS)
        return None if _orientation(image) in _EXIF_TRANSPOSES else image.format


def _orientation(image: Image.Image) -> int:
    # The pixels are usable even if the metadata is damaged.
    with suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _load_upright(image: Image.Image, min_side: int | None) -> DecodedImage:
    full_size = image.size
    drafted = min_side and image.draft(None, (min_side, min_side))
    image.load()
    orientation = _orientation(image)
    width, height = full_size if drafted else image.size
    image = _to_rgb(image)
    if orientation in _EXIF_TRANSPOSES:
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
        if orientation > 4:
            width, height = height, width
    return DecodedImage(width, height, np.array(image))


def _to_rgb(image: Image.Image) -> Image.Image:
    """Convert to RGB, compositing any transparency onto white."""
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bit(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(layer, mask=layer)
    return white


def _to_eight_bit(image: Image.Image) -> Image.Image:
    """Rescale high-bit-depth grayscale, which Pillow would clip to white."""
    values = np.asarray(image)
    levels = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    low = min(float(levels.min()), 0)
    high = float(levels.max())
    if image.mode != "F":
        # Cameras keep 10, 12 or 14 bits in a 16-bit file.
        high = next((2**bits - 1 for bits in (8, 10, 12, 14, 16) if high < 2**bits), high)
    gray = ((levels - low) * (255 / (high - low or 1))).round().astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)
