from trainer_fsdp_fix.checkpoint.catalog.entry import Entry, Status
from trainer_fsdp_fix.checkpoint.remote.lag import Lag
from trainer_fsdp_fix.hf.trainer.unattended.timer import Timer


def after_steps(*ends, **settings):
    timer = Timer(0.0, **settings)
    for now in ends:
        timer.note_step(now)
    return timer


def test_save_every_counts_from_the_last_save():
    timer = after_steps(10, save_every=60)
    assert (timer.wants_save(59, 1), timer.wants_save(60, 1)) == (False, True)
    timer.note_save(70)
    assert (timer.wants_save(129, 1), timer.wants_save(130, 1)) == (False, True)
    assert not timer.wants_stop(1e9, 1, is_saving=False)


def test_the_stop_leaves_room_for_the_last_uploads():
    timer, lag = after_steps(10, deadline=10_000), Lag()
    assert lag.seconds_for_last_uploads(guess=100) == 100
    lag.note_upload(Entry("checkpoint-1", 1, Status.WHOLE), 300)
    lag.note_save(Entry("checkpoint-2", 2, Status.WHOLE))  # Its upload comes before that of the stop.
    uploads = lag.seconds_for_last_uploads(guess=100)
    latest = 10_000 - 2 * (10 + 100 + 2 * 300) - 60
    assert not timer.wants_stop(latest - 1, 100, is_saving=False, uploads=uploads)
    assert timer.wants_stop(latest, 100, is_saving=False, uploads=uploads)


def test_an_upload_that_an_outage_has_held_up_is_forgotten_and_a_backlog_counts():
    lag = Lag()
    for step, seconds in enumerate([5000, 10, 20, 10]):
        lag.note_upload(Entry(f"checkpoint-{step}", step, Status.WHOLE), seconds)
    for step in range(4, 9):
        lag.note_save(Entry(f"checkpoint-{step}", step, Status.WHOLE))
    assert lag.seconds_for_last_uploads(guess=100) == 3 * 20


def test_the_stop_leaves_room_for_the_longest_step_and_a_save():
    timer = after_steps(500, 510, 560, 570, deadline=10_000)  # The first step was a warm-up; one has evaluated.
    latest = 10_000 - 2 * (50 + 100) - 60
    assert not timer.wants_stop(latest - 1, 100, is_saving=False)
    assert timer.wants_stop(latest, 100, is_saving=False)
    assert timer.wants_stop(latest - 200, 100, is_saving=True)


def test_a_save_that_has_never_been_timed_is_tried_in_time():
    timer = after_steps(10, 20, deadline=10_000, guessed_save=1000)
    assert not timer.wants_save(7000, 0)
    assert timer.wants_save(8000, 0)
    assert not timer.wants_stop(8000, 0, is_saving=False)
    assert not timer.wants_save(8100, 30)


def test_an_evaluation_that_this_job_has_not_seen():
    timer = after_steps(10, 20, deadline=10_000, evaluation=1000)
    assert (timer.wants_stop(7900, 1, is_saving=False), timer.wants_stop(8000, 1, is_saving=False)) == (False, True)
    timer.evaluation = None
    assert (timer.wants_save(4999, 0), timer.wants_save(5000, 0), timer.wants_save(5000, 1)) == (False, True, False)
