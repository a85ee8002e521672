"""The public surface may grow, and never shrinks."""

from tests.golden.surface import recorded, surface


def test_nothing_that_was_released_is_gone(tmp_path):
    assert len(recorded()) > 700
    assert sorted(recorded() - surface(tmp_path)) == []
