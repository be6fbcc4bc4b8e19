"""A child that the caller forks cannot wait for the pool, and its end does not touch the pool."""

import pytest

from support.apps import shown, start_in

IN_CHILD = """
    import signal

    def in_child(action):
        '''Return the exit code of a forked child that calls `action`, and then `sys.exit(0)`.'''
        sys.stdout.flush()
        if not (pid := os.fork()):
            signal.alarm(30)
            action()
            sys.exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_every_wait_is_refused(local, form):
    local.driver.set(1)
    body = """
        future, results = pool.apply_async(hold, ["a"]), pool.imap(hold, "b")
        mapped, submitted = pool.map_async(hold, "c"), pool.executor().submit(hold, "d")
        time.sleep(0.1)  # So that a poll would give the PE a turn.

        def try_every_wait():
            assert not future.ready()
            waits = [future.get, future.wait, mapped.get, results.__next__, submitted.result]
            for wait in *waits, lambda: next(as_completed([future])):
                with raises(ConfigError, "forked child"):
                    wait()

        show(in_child(try_every_wait))
        Path("release").touch()
        show([future.get(), *results, *mapped.get(), submitted.result()])
    """
    program = start_in(form, local, body, IN_CHILD).wait(check=True)
    assert shown(program) == [0, [*"abcd"]], program.output


@pytest.mark.parametrize("form", ["plain", "charmrun"])
def test_the_child_exits_with_its_own_code_and_the_pool_goes_on(local, form):
    local.driver.set(1)
    body = f"""
        with {"Pool() as pool, " if form == "plain" else ""}pool.executor() as executor:
            future = executor.submit(hold, "a")
            show([in_child(action) for action in (int, lambda: sys.exit(5), lambda: 1 / 0)])
            Path("release").touch()
            show([future.result(), pool.map(abs, [-1])])
    """
    assert shown(start_in(form, local, body, IN_CHILD).wait(check=True)) == [[0, 5, 1], ["a", [1]]]
