"""The check of Charm4py's private parts. It runs apart, as importing Charm4py loads Charm++."""

import re
import subprocess
import sys
from pathlib import Path

import charm_gpusched

INTERNALS = Path(charm_gpusched.__file__).parent / "charm" / "internals"


def test_it_names_every_missing_symbol_and_covers_all_that_libcharm_calls():
    against_libc = (
        "from charm_gpusched.charm.internals import check, libcharm\n"
        "libcharm.PATH = 'libc.so.6'\n"
        "check.require_supported_charm4py()"
    )
    said = subprocess.run([sys.executable, "-c", against_libc], capture_output=True, text=True)
    called = set(re.findall(r"_library\(\)\.(\w+)", (INTERNALS / "libcharm.py").read_text()))
    assert set(re.findall(r"(\w+) in Charm\+\+", said.stderr)) == called | {"_Cmi_mype"}
