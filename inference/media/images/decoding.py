"""Image decoding: a media file to upright 8-bit RGB pixels."""

import io
import warnings
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from shardwork.connectors.errors import RowError
from shardwork.connectors.media import Media
from shardwork.inference.media.images.formats import PILLOW_FORMATS
from shardwork.inference.media.images.levels import eight_bit, is_mostly_faint, to_rgb
from shardwork.inference.media.images.picture import DecodedImage
from shardwork.inference.media.images.repair import ends_in_an_early_scan, repaired

MAX_BYTES = 1 << 30

# What a decoder fills with, from YCbCr and from CMYK.
_JPEG_GRAYS = (128, 63, 64)
# Pillow keeps only the high byte of 16-bit colour. With fewer levels left, FFmpeg reads it all.
_MIN_LEVELS_OF_DEEP_COLOUR = 128
_FFMPEG_CODECS = {"PNG": "png", "TIFF": "tiff", "PPM": "ppm", "JPEG2000": "jpeg2000"}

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
    return decode_with_format(media, max_pixels, min_side)[0]


def decode_with_format(
    media: Media, max_pixels: int, min_side: int | None
) -> tuple[DecodedImage, str | None]:
    """As `decode`, with the file's format unless another program might see another picture."""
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
            return _load_or_repair(file, min_side)
        except (Image.DecompressionBombWarning, Image.DecompressionBombError) as error:
            raise RowError("too_large", too_large) from error
        except UnidentifiedImageError as error:
            message = f"Not an image that can be decoded. It starts with {head!r}."
            raise RowError("corrupt", message) from error
        except (OSError, SyntaxError) as error:
            raise RowError("corrupt", f"The image is damaged or truncated: {error}") from error


def _load_or_repair(file: BinaryIO, min_side: int | None) -> tuple[DecodedImage, str | None]:
    try:
        decoded, format = _load_upright(file, min_side)
    except (OSError, SyntaxError):
        if not (mended := repaired(_contents(file))):
            raise
        return _load_upright(io.BytesIO(mended), min_side)[0], None
    if (
        format in ("JPEG", "MPO")
        and _may_be_filled(file, decoded)
        and not repaired(_contents(file))
    ):
        raise OSError("its data ends before its last pixels")
    return decoded, format


def _may_be_filled(file: BinaryIO, jpeg: DecodedImage) -> bool:
    """A decoder goes on in gray after an early end marker, and takes zeros for data."""
    corners = jpeg.pixels[[0, 0, -1, -1], [0, -1, 0, -1]]
    file.seek(-16, 2)
    return bool(np.isin(corners, _JPEG_GRAYS).all(axis=1).any()) or not any(file.read())


def _contents(file: BinaryIO) -> bytes:
    file.seek(0)
    return file.read()


def _orientation(image: Image.Image) -> int:
    # The pixels are usable even if the metadata is damaged.
    with suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _load_upright(file: BinaryIO, min_side: int | None) -> tuple[DecodedImage, str | None]:
    file.seek(0)
    stored = Image.open(file, formats=PILLOW_FORMATS)
    full_size, is_deep_colour = stored.size, _is_deep_colour(stored)
    drafted = min_side and stored.draft(None, (min_side, min_side))
    # Pillow turns a TIFF upright as it loads it.
    was_turned = stored.format == "TIFF" and _orientation(stored) != 1
    stored.load()
    if stored.info.get("progressive") and ends_in_an_early_scan(_contents(file)):
        raise OSError("its data ends before its last details")
    orientation = _orientation(stored)
    width, height = full_size if drafted else stored.size
    image: Image.Image = stored
    if is_deep_colour and is_mostly_faint(stored, _MIN_LEVELS_OF_DEEP_COLOUR):
        image = _at_full_depth(_contents(file), stored) or stored
    is_plain = image is stored and not (was_turned or stored.mode.startswith(("I", "F")))
    image = to_rgb(image)
    if orientation in _EXIF_TRANSPOSES:
        is_plain = False
        image = image.transpose(_EXIF_TRANSPOSES[orientation])
        if orientation > 4:
            width, height = height, width
    return DecodedImage(width, height, np.array(image)), stored.format if is_plain else None


def _is_deep_colour(image: ImageFile.ImageFile) -> bool:
    if image.format not in _FFMPEG_CODECS or image.mode not in ("RGB", "RGBA") or not image.tile:
        return False
    arguments = str(image.tile[0].args)
    # Pillow does not tell the depth of JPEG 2000.
    return image.format == "JPEG2000" or ";16" in arguments or "65535" in arguments


def _at_full_depth(data: bytes, image: Image.Image) -> Image.Image | None:
    """16-bit colour, rescaled by its values. None if FFmpeg cannot read the file."""
    import av

    with suppress(av.FFmpegError, IndexError):
        decoder = av.CodecContext.create(_FFMPEG_CODECS[image.format or ""], "r")
        assert isinstance(decoder, av.VideoCodecContext)
        frames = [*decoder.decode(av.Packet(data)), *decoder.decode(None)]
        colour = Image.fromarray(eight_bit(frames[0].to_ndarray(format="rgb48le")))
        if colour.size == image.size:
            if image.mode == "RGBA":
                colour.putalpha(image.getchannel("A"))
            return colour
    return None
