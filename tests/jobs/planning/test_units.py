"""How files are grouped into units."""

from hypothesis import given
from hypothesis import strategies as st

from shardwork.connectors.formats.base import Split
from shardwork.inference.unit_size import UnitSize
from shardwork.jobs.planning.units import group_media


@given(
    sizes=st.lists(st.integers(0, 3000), max_size=200),
    workers=st.integers(1, 8),
    taper=st.booleans(),
)
def test_units_hold_each_file_once_within_their_bounds(sizes, workers, taper):
    files = [Split(str(index), size, "", "media", 1) for index, size in enumerate(sizes)]
    units = list(group_media(files, UnitSize(2, 16, 2000, workers), taper=taper))
    assert [split.uri for unit in units for split in unit] == [file.uri for file in files]
    assert all(0 < len(unit) <= 16 for unit in units)
    assert all(len(unit) == 1 or sum(split.size for split in unit) <= 2000 for unit in units)
