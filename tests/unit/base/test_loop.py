import threading

from charm_gpusched.base.loop import Loop


def test_cancelled_timers_neither_fire_nor_pile_up():
    loop, fired = Loop(), []
    loop.call_later(0, lambda: fired.append("cancelled")).cancel()
    loop.call_later(0, lambda: fired.append("kept"))
    for _ in range(5000):
        timer = loop.call_later(86400, print)
        loop.turn(0)
        timer.cancel()
    assert fired == ["kept"] and len(loop._timers) < 100


def test_another_thread_never_leaves_it_asleep():
    loop, done = Loop(), threading.Semaphore(0)
    ran = []

    def call_in():
        for number in range(2000):
            loop.call_soon(lambda number=number: (ran.append(number), done.release()))
            done.acquire()

    threading.Thread(target=call_in, daemon=True).start()
    watchdog = loop.call_later(60, lambda: 1 / 0)
    while len(ran) < 2000:
        loop.turn(3600)
    watchdog.cancel()
    assert ran == list(range(2000))
