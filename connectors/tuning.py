"""The waits and buffer sizes that suit real stores and corpora."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """The internal waits, buffer sizes and size limits. Tests pass smaller ones.

    They are not job settings. `Stores` carries them to every process of a run.
    """

    backoff_scale: float = 1.0
    """Multiplies each wait before a retry."""

    recovery_seconds: float = 30.0
    """The longest wait for a local model to work again, or for a file with no control beside it."""
    min_load_seconds: float = 30.0
    """The time that loading a model is given, however low `limits.row_timeout` is."""

    lease_renew_seconds: float = 2.0
    lease_silence_seconds: float = 15.0
    """A lease that has not been renewed for this long is taken over."""

    cloud_poll_seconds: float = 1.0
    """The first interval at which a cloud job is polled."""
    cloud_create_seconds: float = 60.0
    """After this long, a request to create a cloud job has failed or shows in listings."""

    listing_batch_files: int = 25_000
    listing_pause_seconds: float = 20.0
    """The longest that a listing pauses to let the first workers start."""
    listing_max_folders: int = 8
    """Folders are listed in parallel if the first page of their parent spans at most this many."""
    segment_splits: int = 25_000
    """The maximum number of splits in one segment of the plan."""
    sample_splits: int = 32
    """How many splits of the largest record file are read to estimate the size of a row."""

    range_bytes: int = 2 << 20
    """What one request fetches of a large object."""
    media_head_bytes: int = 16 << 20
    """What the first request fetches of a media file."""
    decompress_chunk_bytes: int = 256 << 10
    """How much of a compressed file is decompressed at a time."""
    jsonl_sample_bytes: int = 1 << 20
    """A larger plain JSONL file is split by bytes, from the line lengths in a sample this long."""
    max_record_bytes: int = 64 << 20
    """A longer JSONL or CSV record fails as `too_large`."""
    tar_walk_bytes: int = 4 << 20
    """A larger plain tar file is split by bytes, and not member by member."""
    max_member_bytes: int = 1 << 30
    """A larger member of a tar file fails as `too_large`."""
    compared_rows: int = 65_536
    """How many records of a changed file are compared with the output at a time."""
    shard_bytes: int = 256 << 20
    """Past this, a shard's items refer to their media, and the model's worker reads it."""
