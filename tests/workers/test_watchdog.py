import queue

import pytest

from workers.watchdog import Watchdog


def seconds_until_hang(watchdog, hangs, each_second=lambda: None):
    for second in range(1, 1000):
        watchdog.observe(1)
        if hangs:
            return second
        each_second()
    return None


@pytest.mark.parametrize(("expected_step_s", "patience_s"), [(0.1, 30), (10, 200)])
def test_patience_grows_with_the_measured_step(expected_step_s, patience_s):
    hangs = []
    watchdog = Watchdog(30, lambda: expected_step_s, hangs.append)
    watchdog.kick()
    assert seconds_until_hang(watchdog, hangs) == patience_s + 1


@pytest.mark.parametrize("behaviour", ["kick", "rest"])
def test_a_loop_that_turns_or_rests_is_left_alone(behaviour):
    hangs = []
    watchdog = Watchdog(30, lambda: 0.1, hangs.append)
    watchdog.kick()
    assert seconds_until_hang(watchdog, hangs, getattr(watchdog, behaviour)) is None


def test_its_thread_notices_a_loop_that_hangs():
    hangs = queue.Queue()
    watchdog = Watchdog(0.02, lambda: 0, hangs.put)
    watchdog.start()
    watchdog.kick()
    assert hangs.get(timeout=20) > 0.02
    watchdog.rest()
