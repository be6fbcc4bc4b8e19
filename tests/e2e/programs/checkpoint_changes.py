"""What a checkpoint takes for a change, on one host with two GPUs."""

import dataclasses
import functools
import multiprocessing
import os
import re
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import joblib
import numpy as np

from charm_gpusched import (
    CheckpointError,
    PlacementGroup,
    Resources,
    context,
    pool,
    read_checkpoint,
    register_joblib,
)
from charm_gpusched.checkpoint.changes.inputs import LARGE
from support.cases import raises
from support.forms import charm4py_only, run_checks

RATE = 1
ARGS = Namespace(epochs=2, n=3, lr=0.1)
ACTIVATION = np.tanh
MODEL = OUTPUT = None


class Sweep:
    """One call, which a check repeats. Each of its tasks returns another number if it runs."""

    def __init__(self, function, items=(0,), **options):
        self.folder = f"saved/{time.time_ns()}"
        self.function, self.items, self.options = function, items, options
        self.results = self.run()

    def run(self):
        return pool.map(self.function, self.items, checkpoint=self.folder, **self.options)

    def resumes(self):
        assert self.run() == self.results

    def refuses(self, *words):
        with raises(CheckpointError, *words) as caught:
            self.run()
        return str(caught.error)

    def accepts(self, *words):
        subprocess.run(re.search("touch .*", self.refuses(*words))[0], shell=True, check=True)
        self.resumes()


def now(*_):
    return time.time_ns()


def read(path):
    return now(Path(path).read_bytes())


def rated(_):
    return now(RATE, ACTIVATION)


def check_the_way_out_accepts_one_change_of_a_global():
    global RATE, ACTIVATION
    sweep = Sweep(rated)
    RATE = 2
    sweep.accepts("The global RATE, which rated uses, changed")
    for RATE in 3, 1:  # noqa: B007
        sweep.refuses("global RATE")
    RATE = 2
    sweep.resumes()
    ACTIVATION = np.sin
    sweep.refuses("global ACTIVATION")


__HIDDEN = 1


def check_a_global_with_two_leading_underscores():
    global __HIDDEN
    sweep = Sweep(lambda _: now(__HIDDEN))
    __HIDDEN += 1
    sweep.refuses("global __HIDDEN")


def check_the_command_line_counts_only_if_tasks_read_it():
    reading, other = Sweep(lambda _: now(sys.argv[1:])), Sweep(now)
    sys.argv.append("--more")
    reading.refuses("The command line,")
    other.resumes()
    sys.argv.pop()
    reading.resumes()


def epochs_of(args):
    return args.epochs


def trained(_):
    return now(epochs_of(ARGS))


def trained_with(args, _):
    return now(args.epochs)


class Trial:
    def rate(self):
        return ARGS.lr * RATE


def check_only_the_fields_that_tasks_read_count():
    args = ARGS
    sweeps = [Sweep(trained), Sweep(functools.partial(trained_with, ARGS))]
    sweeps += [Sweep(lambda _: now(args.epochs)), Sweep(trained, [Trial()])]
    ARGS.n += 1
    for sweep in sweeps:
        sweep.resumes()
    ARGS.lr *= 2
    sweeps[0].resumes()
    sweeps.pop().refuses("The field ARGS.lr,")
    ARGS.epochs += 1
    sweeps[0].refuses("The field ARGS.epochs,")
    for sweep in sweeps[1:]:
        assert sweep.run() != sweep.results  # In one run, other bound values make another call.


class Verbose:
    def describe(self):
        return vars(ARGS)


def check_an_item_that_reads_all_fields_hides_no_change_from_the_others():
    sweep = Sweep(now, [Trial()])
    ARGS.lr *= 2
    sweep.items = [Verbose(), Trial()]
    sweep.refuses("The field ARGS.lr,")


def check_a_global_that_only_an_items_class_reads():
    global RATE
    sweep = Sweep(now, [Trial()])
    RATE += 1
    sweep.accepts("global RATE")
    Trial.rate = lambda self: RATE
    sweep.accepts("The class Trial")


def check_an_item_that_is_an_edited_function_is_a_new_item():
    sweep = Sweep(now, [rated, parsed])
    code, rated.__code__ = rated.__code__, trained.__code__
    first, second = sweep.run()
    rated.__code__ = code
    assert first != sweep.results[0] and second == sweep.results[1]


@dataclasses.dataclass
class Shared:
    def score(self):
        return 1


def check_a_class_that_arrives_only_through_put():
    sweep = Sweep(functools.partial(now, pool.put(Shared())))
    Shared.score = lambda self: 2
    sweep.refuses("The class Shared")


def check_a_global_under_joblib():
    global RATE
    register_joblib()
    with joblib.parallel_config("charm_gpusched", checkpoint="saved/joblib"):
        fit = joblib.Parallel()
        assert fit([joblib.delayed(rated)(0)])
        RATE += 1
        with raises(CheckpointError, "global RATE"):
            fit([joblib.delayed(rated)(0)])


def check_a_file_counts_by_its_content():
    Path("a.yaml").write_text("lr: 1")
    Path("b.yaml").write_text("lr: 1")
    sweep = Sweep(read, ["a.yaml", os.path.abspath("b.yaml")])
    os.utime("a.yaml", (0, 0))
    sweep.resumes()
    Path("a.yaml").write_text("lr: 2")
    Path("b.yaml").write_text("lr: 2")
    sweep.accepts("The file a.yaml and the file b.yaml, which read reads, changed")
    Path("b.yaml").write_text("lr: 3")
    sweep.refuses("The file b.yaml, which")
    assert sorted(read_checkpoint(sweep.folder)) == sorted(sweep.results)
    (version,) = Path(sweep.folder).glob("read/*/")
    sweep.options = {"checkpoint_version": version.name}
    sweep.resumes()


def parsed(path):
    return now(int(Path(path).read_text()))


def check_a_file_may_be_mended_for_the_task_that_failed_on_it():
    Path("good").write_text("1")
    Path("bad").write_text("one")
    sweep = Sweep(parsed, ["bad", "good", "good", "good"], return_exceptions=True)
    Path("bad").write_text("1")
    first, *others = sweep.run()
    assert type(first) is int and others == sweep.results[1:]


def in_round(_):
    return Path("state").read_text()


def check_a_file_that_the_program_rewrites_for_each_call():
    for _ in "first run", "second run":
        for number in "012":
            Path("state").write_text(number)
            assert pool.map(in_round, [number], checkpoint="saved/rounds") == [number]


def with_outputs(item):
    if item:
        Path("best").write_text(str(item))
        subprocess.run(["sh", "-c", "sleep 0.05; echo $$ > native"], check=True)
        Path("native").read_text()
    (context().directory / "state").write_text("")
    return now(Path("best").read_text(), read(".cache/a"), read("data_cache/a"), read(np.__file__))


def check_caches_and_what_tasks_write_are_no_inputs():
    changed = [Path(name) for name in ("best", "native", ".cache/a", "data_cache/a")]
    for path in changed:
        path.parent.mkdir(exist_ok=True)
        path.write_text("old")
    sweep = Sweep(with_outputs, [0, 1], ncores=1)
    for path in changed:
        path.write_text("new")
    sweep.resumes()


def lazily(_):
    global MODEL
    MODEL = MODEL or read("weights")
    return now()


def check_what_a_runner_has_read_before_the_call():
    Path("weights").write_text("old")
    setup = {"initializer": read, "initargs": ["weights"]}
    sweeps = []
    for function, options in (lazily, {}), (now, setup):
        pool.map(function, range(4), **options)
        sweeps += [Sweep(function, ncores=1, **options) for _ in range(2)]
    Path("weights").write_text("new")
    for sweep in sweeps:
        sweep.refuses("file weights")


def in_a_fork(path):
    child = multiprocessing.get_context("fork").Process(target=read, args=[path])
    child.start()
    child.join()
    return now()


def large_result(path):
    return now(read(path)), bytes(200_000)


def check_a_fork_a_group_and_a_large_result():
    Path("data").write_text("old")
    group = PlacementGroup([Resources(gpus=0, cpus=0.5)] * 2)
    sweeps = [Sweep(in_a_fork, ["data"]), Sweep(read, ["data"], resources=group)]
    sweeps.append(Sweep(large_result, ["data"]))
    for sweep in sweeps:
        sweep.resumes()
    Path("data").write_text("new")
    for sweep in sweeps:
        sweep.refuses("file data")


@charm4py_only
def check_a_task_in_a_pe():
    Path("data").write_text("old")
    sweep = Sweep(read, ["data"], isolate=False)
    sweep.resumes()
    Path("data").write_text("new")
    sweep.refuses("file data")


def check_a_large_file_goes_by_size_and_time():
    with open("large", "wb") as file:
        file.truncate(LARGE + 1)
    sweep = Sweep(read, ["large"])
    sweep.resumes()
    with open("large", "r+b") as file:
        file.seek(100_000)
        file.write(b"!")
    sweep.refuses("file large")


def read_all(_):
    return now(*map(read, Path("images").iterdir()), read("a.yaml"))


def check_the_record_is_bounded_and_a_data_set_hides_no_other_file():
    Path("images").mkdir()
    for number in range(1500):
        Path(f"images/{number}.jpg").touch()
    Path("a.yaml").write_text("old")
    sweep = Sweep(read_all, range(5), ncores=1)
    assert sum(path.stat().st_size for path in Path(sweep.folder).rglob("*.results")) < 120_000
    Path("a.yaml").write_text("new")
    sweep.refuses("file a.yaml")


def fill_global(row):
    OUTPUT[row] = row + 1
    return now()


def fill(output, row):
    output[row] = row + 1
    return now()


def fill_item(item):
    return fill(*item)


def fill_view(view):
    view += 1
    return now()


def check_a_memmap_that_tasks_write_resumes_unless_it_is_emptied():
    def by_global(array, rows):
        global OUTPUT
        OUTPUT = array
        return fill_global, rows

    ways = [
        by_global,
        lambda array, rows: (functools.partial(fill, array), rows),
        lambda array, rows: (functools.partial(fill, pool.put(array)), rows),
        lambda array, rows: (fill_item, [(array, row) for row in rows]),
        lambda array, rows: (fill_view, [array[row] for row in rows]),
    ]
    for number, way in enumerate(ways):

        def opened(mode):
            return np.memmap(f"rows{number}", "i4", mode, shape=(4, 2))  # noqa: B023

        sweep = Sweep(*way(opened("w+"), range(2)))
        sweep.resumes()
        sweep.function, sweep.items = way(array := opened("r+"), range(4))
        assert sweep.run()[:2] == sweep.results
        assert array[:, 0].tolist() == ([1] * 4 if way is ways[-1] else [1, 2, 3, 4])
        for mode in "w+", "r+":
            sweep.function, sweep.items = way(opened(mode), range(4))
            sweep.refuses(f"The memmap rows{number},", 'mode="r+"')


def check_an_emptied_npy_file_is_refused_under_a_label_too_and_each_time():
    def function():
        array = np.lib.format.open_memmap("rows.npy", "w+", "f8", (LARGE // 4,))
        array[:] = np.nan
        return functools.partial(fill, array)

    sweep = Sweep(function(), [20_000], checkpoint_version="1")
    sweep.function = function()
    sweep.accepts("The memmap rows.npy,")
    sweep.items = [20_001]
    sweep.results = sweep.run()
    sweep.function = function()
    sweep.refuses("The memmap rows.npy,")


def first_of(array, _):
    return now(array[0])


def check_a_writable_memmap_that_tasks_only_read_is_an_input():
    def function(values):
        array = np.memmap("input", "i4", "w+", shape=2)
        array[:] = values
        return functools.partial(first_of, array)

    for old, new in ([1, 2], [1, 3]), ([1, 1], [2, 2]):
        sweep = Sweep(function(old))
        sweep.function = function(old)
        sweep.resumes()
        sweep.function = function(new)
        sweep.accepts("The memmap input, which first_of reads, changed")


class Scaled:
    _scale, _made = 1, 0

    def __init__(self):
        Scaled._made += 1


def scaled(_):
    return now(Scaled()._scale, scaled.offset)


def check_a_private_constant_and_a_functions_attribute():
    scaled.offset = 0
    sweep = Sweep(scaled)
    Scaled()
    sweep.resumes()
    Scaled._scale = 2
    sweep.accepts("The global Scaled._scale,")
    scaled.offset = 1
    sweep.refuses("The attribute scaled.offset,")


def variable(name):
    return os.getenv(name)


def with_variables(_):
    os.environ["SET_BY_TASK"] = str(now())
    subprocess.run(["true"], env={**os.environ, "A": "B"}, check=True)
    names = "UNSET", "SLURM_JOB_ID", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SET_BY_TASK"
    return now(os.environ["MODEL"], *map(variable, names))


def check_variables_that_the_users_code_reads():
    os.environ.update(MODEL="small", UNREAD="1", SLURM_JOB_ID="1")
    sweep = Sweep(with_variables)
    os.environ.update(UNREAD="2", SLURM_JOB_ID="2")
    sweep.resumes()
    os.environ["MODEL"] = "large"
    sweep.accepts("The variable MODEL, which with_variables reads, changed")
    os.environ["UNSET"] = ""
    sweep.refuses("The variable UNSET,")


run_checks()
