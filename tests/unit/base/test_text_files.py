"""Settings files and nodelists in the encodings that editors save them in."""

import pytest

from charm_gpusched.base.errors import ConfigError
from charm_gpusched.base.text_files import read_text


def read(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    return read_text(tmp_path / "file", "test file", 1000, 100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
def test_unicode_is_read_as_it_was_typed(tmp_path, encoding, bom):
    data = f"{bom}a = 'café'\r\nb\r\n".encode(encoding)
    assert read(tmp_path, data).splitlines() == ["a = 'café'", "b"]


@pytest.mark.parametrize(
    "line",
    [
        'state_dir = "/data/café"',
        "state_dir = '/data/run #1/café' # here",
        "host a ++pathfix /home/rené /users/rene",
        "host a ++setup source /opt/c#/café.sh",
    ],
)
def test_a_latin_1_byte_in_a_value_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(ConfigError, match=r"file: line 2 is not UTF-8.*Save"):
        read(tmp_path, f"# René's\n{line}\n".encode("latin-1"))


def test_a_latin_1_byte_in_a_comment_does_no_harm(tmp_path):
    text = read(tmp_path, "# René's\na = 'b'  # 'café'\n".encode("latin-1"))
    assert text.splitlines()[1].startswith("a = 'b'  #")


def test_utf_16_that_is_cut_short_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"file is not a test file.*UTF-8"):
        read(tmp_path, "a\nb".encode("utf-16")[:-1])
