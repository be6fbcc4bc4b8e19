"""A top level that is run again empties and removes nothing that exists."""

import builtins
import os
import threading
from pathlib import Path

import numpy as np
import pytest

from charm_gpusched.base.program.repeats import sparing_files

IMPORTS = "import json, numpy, os, shutil, subprocess, tempfile; from pathlib import Path\n"


@pytest.fixture(autouse=True)
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("out/inner")
    Path("out/inner/file").write_text("by tasks\n")
    os.symlink("out", "latest")


def repeat(code):
    namespace = {"FILE": "out/inner/file"}
    exec(IMPORTS, namespace)
    with sparing_files():
        exec(code, namespace)
    return namespace


@pytest.mark.parametrize(
    "code",
    [
        "open(FILE, 'w').close()",
        "with open(FILE, mode='w+') as f: json.dump([1], f); f.seek(0); assert json.load(f) == [1]",
        "Path('latest/inner/file').write_bytes(b'x')",
        "os.close(os.open(FILE, os.O_WRONLY | os.O_TRUNC))",
        "os.truncate(FILE, 0)",
        "shutil.rmtree('out'); os.makedirs('out/inner')",
        "Path(FILE).unlink(); Path(FILE).open('x').close(); Path(FILE).open('a').write('head')",
        "os.remove('latest'); os.symlink('elsewhere', 'latest')",
        "shutil.move('out', 'backup'); Path('out').mkdir()",
        "Path('draft').write_text('x'); os.replace('draft', FILE)",
        "shutil.copy(os.__file__, FILE)",
        "with open(FILE, 'wb') as f: numpy.savez(f, [1])",
        "assert not os.system('rm -rf out; mkdir out'); os.makedirs('out/inner')",
        "subprocess.run(['rm', '-r', 'out'], check=True); os.mkdir('out')",
        "subprocess.check_call('rm out/*/*', shell=True)",
    ],
)
def test_what_exists_is_spared(code):
    repeat(code)
    assert Path("latest/inner/file").read_text() == "by tasks\n"
    assert sorted(os.listdir()) == ["latest", "out"]


def test_a_file_that_stays_open_gets_tasks_lines_but_no_second_header():
    log = repeat("log = open(FILE, 'w'); log.write('header')")["log"]
    with log:
        log.write("later\n")
    assert Path("out/inner/file").read_text() == "by tasks\nlater\n"


@pytest.mark.parametrize("make", ["memmap", "lib.format.open_memmap"])
def test_a_mapped_file_keeps_its_rows_and_takes_more(make):
    code = f"table = numpy.{make}('table', dtype='u1', mode='w+', shape=(3,))"
    for row in range(3):
        repeat(code)["table"][row] = row + 1
    assert np.fromfile("table", "u1")[-3:].tolist() == [1, 2, 3]


def test_what_the_repeat_has_made_is_its_own():
    repeat(
        "with tempfile.TemporaryDirectory(dir='.') as folder: os.system(f'touch {folder}/native')\n"
        "Path('lock').touch(exist_ok=False); os.remove('lock')\n"
        "Path('new').write_text('long'); Path('new').write_text('x')\n"
        "os.system('echo x >download'); os.replace('download', 'cached')"
    )
    assert sorted(os.listdir()) == ["cached", "latest", "new", "out"]
    assert Path("new").read_text() == "x"
    with pytest.raises(FileExistsError):
        repeat("os.mkdir('out')")


def test_other_threads_and_later_code_are_left_alone():
    stock = builtins.open, os.remove
    with sparing_files():
        thread = threading.Thread(target=Path("out/inner/file").write_text, args=["saved"])
        thread.start()
        thread.join()
        remove = os.remove
    assert Path("out/inner/file").read_text() == "saved" and (builtins.open, os.remove) == stock
    remove("out/inner/file")
    assert not os.listdir("out/inner")
