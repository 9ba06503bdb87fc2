"""Schedules, without running anything."""

import itertools

import pytest

import autopar
from autopar.ir.schedules import Action, in_flight, play, schedule
from autopar.strategies import SCHEDULES


def step_time(name, stages, virtual, count):
    """In units of a stage's forward. Its backward takes two, half of which are for the weights."""
    times = {"forward": 1, "backward": 1 if name == "zero-bubble" else 2, "weights": 1}
    played = play(schedule(name, stages, stages * virtual, count), lambda a: times[a.kind] / virtual)
    return max(end for _, end in played.values())


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_schedule_runs_every_action_once_and_ends(name):
    for stages, virtual, count in itertools.product((1, 2, 3, 4, 8), (1, 2, 3), (1, 2, 3, 5, 8, 11, 17)):
        actions = schedule(name, stages, stages * virtual, count)
        kinds = ("forward", "backward", "weights")[: 2 + (name == "zero-bubble")]
        wanted = sorted(itertools.product(kinds, range(stages * virtual), range(count)))
        assert sorted(itertools.chain(*actions)) == wanted == sorted(play(actions, lambda _: 1))


def test_bubbles_and_activations_are_the_textbook_ones():
    assert step_time("gpipe", 4, 1, 8) == step_time("1f1b", 4, 1, 8) == 3 * (8 + 3)
    assert step_time("interleaved", 4, 2, 8) == 3 * (8 + 3 / 2)
    assert step_time("zero-bubble", 4, 1, 8) == 3 * 8 + 3
    assert [in_flight(own) for own in schedule("1f1b", 4, 4, 8)] == [4, 3, 2, 1]
    assert [in_flight(own) for own in schedule("gpipe", 4, 4, 8)] == [8] * 4


def test_a_schedule_that_would_hang_is_refused():
    with pytest.raises(autopar.PlanError, match="wait for each other"):
        play([[Action("backward", 0), Action("forward", 0)], [Action("forward", 1)]], lambda _: 1)
