"""Chooses the reviewer for a task."""

import pyarrow as pa

from shardwork.jobs.commands.review.detections import DetectionReviewer
from shardwork.jobs.commands.review.embeddings import EmbeddingReviewer
from shardwork.jobs.commands.review.labels import LabelReviewer, ReplyReviewer
from shardwork.jobs.commands.review.reviewer import Reviewer
from shardwork.jobs.commands.review.transcripts import TranscriptReviewer

_SPECIALIZED = (
    DetectionReviewer(),
    TranscriptReviewer(),
    LabelReviewer(),
    EmbeddingReviewer(),
    ReplyReviewer(),
)


def reviewer_for(task_columns: pa.Schema) -> Reviewer:
    """The first reviewer that understands the columns a task declares, or else the generic one."""
    for reviewer in _SPECIALIZED:
        if set(reviewer.main_columns + reviewer.required_columns) <= set(task_columns.names):
            return reviewer
    return Reviewer()
