from burnish.training.retention import kept_steps
from burnish.training.settings import CheckpointSettings


def survivors(hours, settings, best=None):
    """Saves one checkpoint after another, as a run does."""
    present = {}
    for step, hour in enumerate(hours, 1):
        present[step] = hour * 3600
        present = {each: present[each] for each in kept_steps(present, settings, best)}
    return sorted(present)


def test_the_newest_and_the_best_are_kept():
    assert survivors(range(6), CheckpointSettings(keep=2), best=2) == [2, 5, 6]


def test_keep_zero_keeps_all():
    assert survivors(range(4), CheckpointSettings(keep=0)) == [1, 2, 3, 4]


def test_the_first_after_each_deadline_is_kept_for_good():
    hours = [0.5, 1.5, 2.5, 3.5, 4.1, 5, 5.5, 5.9]
    assert survivors(hours, CheckpointSettings(keep=1, keep_every_hours=2)) == [3, 5, 8]


def test_a_deadline_moves_on_from_its_old_value():
    assert survivors([1, 7, 7.1, 7.2, 7.3, 7.4], CheckpointSettings(keep=1, keep_every_hours=2)) == [2, 3, 4, 6]
