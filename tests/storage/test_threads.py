"""Work that runs ahead in threads."""

import threading

import pytest

from trainer_fsdp_fix.storage.threads import worked_ahead


def test_results_come_in_order_though_later_ones_finish_first():
    third_is_done = threading.Event()

    def work(item):
        if item == 2:
            third_is_done.set()
        assert third_is_done.wait(30)
        return item * 10

    assert list(worked_ahead(range(7), work, 2)) == [0, 10, 20, 30, 40, 50, 60]


def test_it_stays_a_fixed_distance_ahead_and_raises_a_failure_in_its_turn():
    taken = []
    results = worked_ahead((taken.append(item) or item for item in range(100)), lambda item: 6 // (2 - item), 3)
    assert (next(results), next(results), len(taken)) == (3, 6, 5)
    with pytest.raises(ZeroDivisionError):
        next(results)
