"""The image formats that are read. This module imports no decoder, so the driver can use it."""

EXTENSIONS = frozenset(
    {"jfif", "jpe", "jpeg", "jpg", "mpo", "png", "webp"}
    | {"avif", "heic", "heif", "hif"}
    | {"bmp", "gif", "jp2", "pgm", "ppm", "tif", "tiff"}
)
"""What counts as an image in a folder. How a file is decoded depends only on its content."""

PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "JPEG2000", "PPM", "TIFF")
"""Only those that Pillow decodes itself. For PostScript it would start another program."""

MEDIA_TYPES = {
    **dict.fromkeys(("JPEG", "MPO"), ("image/jpeg", "jpg")),
    **{name: (f"image/{name.lower()}", name.lower()) for name in ("PNG", "WEBP", "AVIF", "BMP")},
    "GIF": ("image/gif", "gif"),
    "HEIF": ("image/heic", "heic"),
    "JPEG2000": ("image/jp2", "jp2"),
    "PPM": ("image/x-portable-anymap", "ppm"),
    "TIFF": ("image/tiff", "tiff"),
}
"""With an extension, by Pillow's name for the format."""
