"""The supported audio formats. This module imports no decoder, so the driver can use it."""

EXTENSIONS = frozenset(
    {"aif", "aifc", "aiff", "au", "caf", "rf64", "sph", "w64", "wav", "wave"}
    | {"ape", "flac", "wv"}
    | {"aac", "ac3", "amr", "awb", "m4a", "m4b", "mp2", "mp3", "mpga", "wma"}
    | {"mka", "oga", "ogg", "opus", "spx", "weba"}
    | {"3gp", "avi", "mkv", "mov", "mp4", "webm"}
)
"""The extensions that select audio files in a folder. Decoding goes by content alone."""

FFMPEG_CONTAINERS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,matroska,mov,mp3,mpegts,"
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
