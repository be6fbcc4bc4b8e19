"""Has a batch job run the code as it was when the job was submitted.

sbatch copies only the job script, and runs nothing of ours. So `jobscript` saves the code, with a
small program that the job starts in place of the user's. That program calls `run`.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...base import files
from ...base.notices import say
from ...base.program import pinning, script, sources
from ...base.program.interpreter import run_as_main
from ...base.program.sources import Code, Source
from ...base.text import printable

_SAME_MOMENT = 60
"""A job that is submitted within this many seconds of the saving counts as submitted then."""
_KEPT_SECONDS = 90 * 86400
_SAVED = "code.json"

Texts = Mapping[str, Sequence[str]]
"""Each module's file and its text, in Latin-1 so that JSON holds any bytes. "" is the script."""


def save(argv: Sequence[str], is_plain: bool, state_dir: Path) -> Path | None:
    """Save a program's code, and return the file that runs it. None for an installed module."""
    module, file = (argv[1], "") if argv[0] == "-m" else (None, os.path.abspath(argv[0]))
    folder = os.getcwd() if module else os.path.dirname(os.path.realpath(file))
    main = Source(file, f"import {module}".encode() if module else Path(file).read_bytes())
    found = pinning.named_in(Code(quoted=[main]), _search_path(folder, main.text))
    if module:
        module = next((name for name in (f"{module}.__main__", module) if name in found), None)
        if not module:
            return None
    else:
        found[""] = main
    texts = {name: (each.file, each.text.decode("latin-1")) for name, each in found.items()}
    saved = {"time": time.time(), "directory": os.getcwd(), "first": folder, "texts": texts}
    saved |= {"module": module, "argument": found[module].file if module else argv[0]}

    for old in files.private_folder(state_dir / "code").iterdir():
        if old.stat().st_mtime < time.time() - _KEPT_SECONDS:
            shutil.rmtree(old, ignore_errors=True)
    name = hashlib.sha256(files.encode_json(saved)).hexdigest()[:16]
    home = files.private_folder(state_dir.absolute() / "code" / name)
    files.write_json(home / _SAVED, saved)
    # `charm-gpusched run` tells the form by the imports, even by one that is never reached.
    form = "" if is_plain else "if False:\n    import charm4py\n"
    starter = home / os.path.basename(found[module or ""].file)
    starter.write_text(f"from {__name__} import run\n{form}run(__file__)\n")
    return starter


def run(starter: str) -> None:
    """Run the saved program in this process, as Python would run the user's."""
    home = Path(starter).parent
    saved = json.loads((home / _SAVED).read_bytes())
    module, file, first = saved["module"], os.path.abspath(saved["argument"]), saved["first"]
    texts: Texts = {}
    if os.getcwd() == saved["directory"]:
        texts = _texts_of_job(home, saved["texts"], saved["time"])
    else:  # It was submitted in another checkout, whose files have not been saved.
        first = os.getcwd() if module else os.path.dirname(os.path.realpath(file))
    named = {name: Source(path, text.encode("latin-1")) for name, (path, text) in texts.items()}
    sys.path[:] = [first if entry == str(home.resolve()) else entry for entry in sys.path]
    sources.serve(Code(named=named))
    if not (main := pinning.source_of(module) if module else named.pop("", None)):
        main = Source(file, Path(file).read_bytes())
    sys.argv[0] = script.true_name = main.file if module else saved["argument"]
    run_as_main(*main, module)


def _search_path(folder: str, text: bytes) -> list[str]:
    """Return the program's path, and last the folders that it may be about to add to that."""
    lines = os.fsdecode(b" ".join(re.findall(rb"sys\.path\b.*", text)))
    names = ["", *re.findall(r"['\"]([^'\"]+)['\"]", lines)] if lines else []
    bases = os.getcwd(), folder, os.path.dirname(folder)
    return [folder, *sys.path[1:], *(os.path.abspath(Path(b, n)) for n in names for b in bases)]


def _texts_of_job(home: Path, saved: Texts, saved_at: float) -> Texts:
    """Choose each file's text once for the job: a requeue gives it a new time of submission."""
    job = os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ.get("SLURM_JOB_ID")
    if not job:
        return {}
    if chosen := sources.read(str(record := home / f"job-{job}.json")):
        return dict(json.loads(chosen))
    submitted, texts, edited = _submission_time(), {}, []
    is_current = submitted - saved_at < _SAME_MOMENT
    for name, (file, text) in saved.items():
        now = sources.read(file)
        is_edited = now is None or os.path.getctime(file) >= submitted
        if is_edited and is_current:
            texts[name] = file, text
        elif now is not None:
            texts[name] = file, now.decode("latin-1")
        edited += [file] * (is_edited and now != text.encode("latin-1"))
    if edited:
        outcome = (
            "The job runs the earlier text."
            if is_current
            else "The job runs the later text, as its script was written long before. To pin the "
            "code, pipe `charm-gpusched jobscript` into sbatch."
        )
        say(printable(f"Edited since the job was submitted: {', '.join(edited)}. {outcome}"))
    with contextlib.suppress(OSError):
        files.write_json(record, texts)
    return texts


def _submission_time() -> float:
    """Return when this job was submitted, or the present if SLURM cannot be asked."""
    command = ["squeue", "--noheader", "--format=%V", f"--jobs={os.environ['SLURM_JOB_ID']}"]
    variables = {name: v for name, v in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        said = subprocess.check_output(command, env=variables | {"SLURM_TIME_FORMAT": "%s"})
        return float(said.split()[0])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return time.time()
