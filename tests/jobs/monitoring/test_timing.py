"""Which stage the workers' times show to be the bottleneck."""

import pytest

from shardwork.jobs.monitoring.timing import Timing


@pytest.mark.parametrize(
    ("timing", "starved", "stage"),
    [
        (Timing(answering=90, writing=5, waiting=5), 0, "model"),
        (Timing(answering=60, waiting=40), 0, "reading"),
        (Timing(answering=60, waiting=40), 0.9, "listing"),
        (Timing(answering=30, reading=60, waiting=10), 0, "reading"),
        (Timing(answering=30, writing=60, waiting=10), 0, "writing"),
        (Timing(answering=10, reading=10, waiting=80), 0, "scheduling"),
    ],
)
def test_the_bottleneck(timing, starved, stage):
    assert timing.bottleneck(starved, is_remote=False) == stage
