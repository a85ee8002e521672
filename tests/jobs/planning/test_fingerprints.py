"""The compact record of which files are planned."""

from hypothesis import given
from hypothesis import strategies as st

from shardwork.jobs.planning.fingerprints import Fingerprints, Seen


@given(
    st.dictionaries(st.text(), st.text(max_size=1)), st.dictionaries(st.text(), st.text(max_size=1))
)
def test_fingerprints_compare_as_the_names_do(planned, listed):
    listed |= dict(list(planned.items())[::3]) | dict.fromkeys(list(planned)[1::3], "")
    known = Fingerprints(planned.items())
    assert known.see(list(listed), list(listed.values())) == [
        Seen.UNKNOWN if uri not in planned else Seen.SAME if planned[uri] == now else Seen.CHANGED
        for uri, now in listed.items()
    ]
    assert known.all_seen == (planned.keys() <= listed.keys())
