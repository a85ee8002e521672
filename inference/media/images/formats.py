"""The supported image formats. This module imports no decoder, so the driver can use it."""

EXTENSIONS = frozenset(
    {"jfif", "jpe", "jpeg", "jpg", "mpo", "png", "webp"}
    | {"avif", "heic", "heif", "hif"}
    | {"bmp", "gif", "jp2", "pgm", "ppm", "tif", "tiff"}
)
"""The extensions that select image files in a folder. Decoding goes by content alone."""

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF")
"""The formats that Pillow may open. For PostScript it would start another program."""

MEDIA_TYPES = {
    **dict.fromkeys(("JPEG", "MPO"), ("image/jpeg", "jpg")),
    **{name: (f"image/{name.lower()}", name.lower()) for name in ("PNG", "WEBP", "AVIF", "BMP")},
    "GIF": ("image/gif", "gif"),
    "HEIF": ("image/heic", "heic"),
    "JPEG2000": ("image/jp2", "jp2"),
    "PPM": ("image/x-portable-anymap", "ppm"),
    "TIFF": ("image/tiff", "tiff"),
}
"""The MIME type and extension of each format, by Pillow's name for it."""
