"""What a runner undoes between tasks. Each test has a process of its own, as this hooks imports."""

import subprocess
import sys
import textwrap

START = """
import os, threading
from charm_gpusched.caller_state.surroundings.process_state import ProcessState
os.umask(0o077)
"""


def run(code, directory):
    subprocess.run([sys.executable, "-c", START + textwrap.dedent(code)], cwd=directory, check=True)


def test_threads_that_import_never_set_another_umask(tmp_path):
    code = """
        os.umask(0o002)
        state = ProcessState()
        set_umask, masks_set = os.umask, []
        os.umask = lambda mask: masks_set.append(mask) or set_umask(mask)
        threads = [threading.Thread(target=__import__, args=[name]) for name in ("csv", "wave")]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert set(masks_set) == {0o002} and set_umask(0) == 0o002, masks_set
    """
    run(code, tmp_path)


def test_the_umask_that_an_import_sets_stays_and_a_tasks_does_not(tmp_path):
    (tmp_path / "sets_umask.py").write_text("import os; os.umask(0o027)")
    code = """
        state = ProcessState()
        import sets_umask
        os.umask(0)
        assert state.restore() is None and os.umask(0) == 0o027
    """
    run(code, tmp_path)


def test_a_runner_itself_imports_no_library_that_it_would_have_to_seed(tmp_path):
    code = """
        import sys
        import charm_gpusched.base.program.repeats, charm_gpusched.worker.runner.child
        assert not {"random", "numpy", "torch"} & sys.modules.keys()
    """
    run(code, tmp_path)
