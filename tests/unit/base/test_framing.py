import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from charm_gpusched.base.framing import FrameReader, frame, read_frame


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.binary(max_size=40)), st.integers(1, 60))
def test_frames_come_out_whole_however_the_stream_is_cut(contents, piece):
    stream, reader = b"".join(map(frame, contents)), FrameReader()
    pieces = [stream[at : at + piece] for at in range(0, len(stream), piece)]
    assert [content for data in pieces for content in reader.feed(data)] == contents


@pytest.mark.parametrize("missing", [1, 6, 13])
def test_a_stream_that_ends_inside_a_frame_gives_none_of_it(missing):
    stream = io.BytesIO((frame(b"first") + frame(b"other"))[:-missing])
    assert read_frame(stream) == b"first"
    with pytest.raises(EOFError):
        read_frame(stream)
