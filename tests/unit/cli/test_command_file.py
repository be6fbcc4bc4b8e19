"""Files of commands as people save them."""

import io
import os

import pytest

from charm_gpusched.base.errors import ConfigError
from charm_gpusched.cli.exec.command_file import read_commands

SWEEP = """\
#!/bin/bash
# A sweep

python train.py --name "é #1"  # the baseline
python train.py \\
  --rate 0.1
"""


def commands(content):
    data = content.encode() if isinstance(content, str) else content
    return list(read_commands(io.BufferedReader(io.BytesIO(data))))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", " \t\n"])
def test_encodings_and_line_ends(encoding, line_end):
    assert commands(SWEEP.replace("\n", line_end).encode(encoding)) == [
        (4, 'python train.py --name "é #1"  # the baseline'),
        (5, "python train.py   --rate 0.1"),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a\nb", ["a", "b"]),
        ("\ufeffa\n\ufeff# joined by cat\n\ufeffb\n", ["a", "b"]),
        ("a\\\nb\nc", ["ab", "c"]),
        ("a \\\\\nb", ["a \\\\", "b"]),
        ("a \\ # why\nb", ["a b"]),
        ("a b\\ #c\nd", ["a b\\ #c", "d"]),
        ("a # in C:\\\nb # and |\nc", ["a # in C:\\", "b # and |", "c"]),
        ("a \\\n# --off \\\n--on\nb", ["a --on", "b"]),
        ("a \\\n# --off\nb", ["a", "b"]),
        ("a \\\n\nb \\", ["a", "b"]),
        ("cd x && # first\n\n# then\na |\nb\nc", ["cd x && a | b", "c"]),
        ("a & # it's slow\nb 'x \\\n y # z' &", ["a", "b 'x  y # z'"]),
        ("a --name done <<< x # don't\nb $CUDA_VISIBLE_DEVICES # CUDA_VISIBLE_DEVICES=1", None),
        ("set -e; a\ncd x && a\nexport N=1; a\nN=1 a\nN=1;a\nsource x || a\necho '\x1b[0m'", None),
        ("a \\|\nb", ["a \\|", "b"]),
        ("a &\nb 2>&1 & # later\nc \\&", ["a", "b 2>&1", "c \\&"]),
        ("for x in 1 2; do a $x; done\ndo_it\n{ a; }\n( a )", None),
        ("echo '\x0c\u2028' a", None),
    ],
)
def test_where_a_command_ends(content, expected):
    assert [command.text for command in commands(content)] == (expected or content.split("\n"))


def test_bytes_of_another_encoding_reach_the_shell_unchanged():
    (command,) = commands(b"# caf\xe9\ncat caf\xe9\n")
    assert os.fsencode(command.text) == b"cat caf\xe9"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("for x in 1 2; do\n  rm -r out/$x\ndone\n", r"Line 1 \(for x.*not a whole command"),
        ("if a\nthen b\nfi", "Line 1"),
        ("f() {\n a\n}", "Line 1"),
        ("a\npython -c '\nb\n'", "Line 2.*matching"),
        ("python <<END\nb\nEND", "Line 1.*here-document"),
        ("(cd x\nb)", "Line 1"),
        ("a\ndone", "Line 2"),
        ("cd runs # first\nrm -r old", r"Line 1 \(cd runs # first\) would have no effect"),
        ("a\nNAME='b c'\nd $NAME", "Line 2.*no effect"),
        ("conda activate torch\na", "Line 1.*no effect"),
        ("cd runs || exit 1\na", "Line 1.*no effect"),
        ("module load a && export A=1; B=$(date +%s) C=(a b);\na", "Line 1.*no effect"),
        ("nohup python a.py > log 2>&1 & echo $! > pid; disown", "Line 1.*background"),
        ("set -e\na", "Line 1.*no effect"),
        ("CUDA_VISIBLE_DEVICES=$G a", "Line 1.*another GPU"),
        ("a \x1b[31mb\x1b[0m", "colour codes"),
        ("a\nCUDA_VISIBLE_DEVICES=1 b &", "Line 2.*another GPU"),
        ("a\n\x1b\0", r"Line 2 \(\\x1b\\x00\) is not text"),
    ],
)
def test_what_would_run_wrongly_is_refused(content, complaint):
    with pytest.raises(ConfigError, match=complaint):
        commands(content)


def test_a_command_is_given_before_the_next_line_has_come():
    read_end, write_end = os.pipe()
    with open(read_end, "rb") as reader, open(write_end, "wb", buffering=0) as writer:
        stream = read_commands(reader)
        writer.write(b"first\r\nsecond \\\n")
        assert next(stream).text == "first"
        writer.write(b"  half\n")
        assert next(stream).label == "second half"
