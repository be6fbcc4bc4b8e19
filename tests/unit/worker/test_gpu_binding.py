"""What a task's forked children may do with its GPUs."""

import multiprocessing
import os

import pytest

from charm_gpusched.worker.runner.gpu_binding import protected


def choose(value):
    os.environ["CUDA_VISIBLE_DEVICES"] = value
    os.system("echo sees [$CUDA_VISIBLE_DEVICES]")


@pytest.mark.parametrize(
    ("gpus", "asked", "given"),
    [
        ("2,3", "3", "3"),
        ("2,3", "1", "3"),
        ("2,3", "1, 0", "3,2"),
        ("GPU-a,GPU-b", "1", "GPU-b"),
        ("1,2", "1", "1"),
        ("2", "", ""),
        ("2,3", "4", None),
        ("1,2", "0", None),  # Counting from 0 would give both children the first.
        ("", "0", None),
    ],
)
def test_a_forked_child_gets_those_it_asks_for_or_is_told(monkeypatch, capfd, gpus, asked, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    warnings = []
    with protected(warnings.append):
        child = multiprocessing.get_context("fork").Process(target=choose, args=[asked])
        child.start()
        child.join()
        in_child = capfd.readouterr()
        choose(asked)
    assert in_child.out == f"sees [{gpus if given is None else given}]\n"
    assert ("That is ignored" in in_child.err) == (given is None)
    assert capfd.readouterr().out == f"sees [{gpus}]\n" and len(warnings) == 1
