"""The supported audio formats. This module imports no decoder, so the driver can use it."""

EXTENSIONS = frozenset(
    {"aif", "aifc", "aiff", "au", "caf", "rf64", "sph", "w64", "wav", "wave"}
    | {"ape", "flac", "wv"}
    | {"aac", "ac3", "eac3", "amr", "awb", "m4a", "m4b", "mp2", "mp3", "mpga", "wma"}
    | {"mka", "oga", "ogg", "opus", "spx", "weba"}
    | {"3gp", "avi", "mkv", "mov", "mp4", "webm"}
    | {"3g2", "asf", "f4v", "flv", "m2ts", "m4v", "mpeg", "mpg", "mts", "ogv", "ts", "vob", "wmv"}
)
"""The extensions that select audio files in a folder. Decoding goes by content alone."""

SHARED_EXTENSIONS = (".ts", ".mts")
"""TypeScript has these too, so such a file in a folder counts only if `is_transport_stream`."""


def is_transport_stream(head: bytes) -> bool:
    """Whether a file's first kilobyte has the sync byte of MPEG-TS at the start of each packet."""
    return b"\0" in head and any(
        head[start::size].count(b"G") == len(head[start::size]) > 2
        for size in (188, 192, 204)
        for start in range(size)
    )


FFMPEG_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,"
    "nistsphere,ogg,w64,wav,wv"
)
"""The containers that FFmpeg may open. A playlist (hls, concat, dash) would open other files."""

MEDIA_TYPES = {
    **dict.fromkeys(("wav", "wavex"), ("audio/wav", "wav")),
    "flac": ("audio/flac", "flac"),
    "mp3": ("audio/mpeg", "mp3"),
    "ogg": ("audio/ogg", "ogg"),
    "mov": ("audio/mp4", "m4a"),
    "webm": ("audio/webm", "webm"),
    "matroska": ("audio/matroska", "mka"),
    "aac": ("audio/aac", "aac"),
    "ac3": ("audio/ac3", "ac3"),
    "aiff": ("audio/aiff", "aiff"),
    "amr": ("audio/amr", "amr"),
    "asf": ("audio/x-ms-wma", "wma"),
    "au": ("audio/basic", "au"),
    "caf": ("audio/x-caf", "caf"),
}
"""The MIME type and extension of each container. Any other is sent to endpoints as WAV."""
