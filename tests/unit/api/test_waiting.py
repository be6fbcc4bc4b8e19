import threading

import pytest

from charm_gpusched.api.connection import ThreadWaiter


@pytest.mark.parametrize("seconds", [0, 1e-6])
def test_a_sleep_with_hardly_any_time_left_ends(seconds):
    def sleep_often():
        for _ in range(30_000):
            ThreadWaiter().sleep(seconds)

    thread = threading.Thread(target=sleep_often, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive()
