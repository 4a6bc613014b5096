"""A restored `ReplayLoop` goes on where it stopped, with its scorecard's rows."""

import io
from pathlib import Path

import pytest
import torch
from support import results

from cl_replay import BalancedReview, Concurrent, GDumb, ReplayLoop, Scorecard, Sequential
from cl_replay.errors import UsageError
from cl_replay.replay import OnlineReservoir, Reservoir, TaskBalanced

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ROWS = [[0.9, 0.1, 0.1], [0.6, 0.8, 0.1], [0.3, 0.6, 0.9]]
MATRIX = [[0.9, None, None], [0.6, 0.8, None], [0.3, 0.6, 0.9]]


def new_loop(strategy=Sequential(), buffer=TaskBalanced(6), **options):
    return ReplayLoop(strategy, buffer, **{"seed": 0, **options})


def task_data(task):
    return [(10 * task + row, task) for row in range(10)]


def learn(loop, tasks=1):
    for _ in range(tasks):
        list(loop.stages(task_data(loop.task)))
    return loop


def saved(loop, **options):
    torch.save(loop.state_dict(**options), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def released(state):
    return {key: x for key, x in state.items() if key not in ("method", "may_repeat", "matrices")} | {"format": 2}


def restored(state, *parts, **options):
    (loop := new_loop(*parts, **options)).load_state_dict(state)
    return loop


def two_tasks(folder=None, settings=None):
    """The states from just before and just after the second row."""
    card = Scorecard(loop := learn(new_loop()), 3, folder, settings)
    card.add(ROWS[0])
    before = saved(learn(loop))
    card.add(ROWS[1])
    return before, saved(loop)


@pytest.mark.parametrize("how", ["new folder", "own folder", "saved before add", "released", "card first"])
def test_a_new_scorecard_carries_on(how):
    before, after = two_tasks("run")
    state = {"saved before add": before, "released": released(after)}.get(how, after)
    loop, folder = new_loop(), "other" if how in ("new folder", "card first") else "run"
    card = Scorecard(loop, 3, folder) if how == "card first" else None
    loop.load_state_dict(state)
    card = card or Scorecard(loop, 3, folder)
    learn(loop)
    logged = card.add(ROWS[2])
    assert (logged["task"], logged["acc"], logged["bwt_final"]) == pytest.approx((2, 0.6, -0.4))
    assert (results(folder)["matrix"], results(folder)["complete"]) == (MATRIX, True)


def test_two_scorecards_keep_their_own_rows():
    loop = learn(new_loop())
    for value, kind in enumerate(["test", "test", "validation"]):
        Scorecard(loop, 2, evaluated_on=kind).add([value / 4])
    loop = restored(saved(loop))
    cards = [Scorecard(loop, 2, evaluated_on=kind) for kind in ("validation", "test", "test")]
    assert [card.matrix[0][0] for card in cards] == [0.5, 0, 0.25]


@pytest.mark.parametrize("cause", ["released", "other settings", "skipped"])
def test_unknown_rows_are_refused_until_they_are_given_or_skipped(cause):
    _, state = two_tasks()
    loop = (
        learn(new_loop(), 2) if cause == "skipped" else restored(released(state) if cause == "released" else state)
    )
    card = Scorecard(learn(loop), 3, settings={"lr": 1} if cause == "other settings" else None)
    with pytest.raises(UsageError, match="task 0 has no row"):
        card.add(ROWS[2])
    card.add([0.9])
    card.skip()
    card.add(ROWS[2])
    assert card.matrix == [MATRIX[0], [None] * 3, MATRIX[2]]
    assert (card.metrics()["acc"], card.metrics()["bwt"]) == (pytest.approx(0.6), None)


@pytest.mark.parametrize("row", [[0.9], ROWS[0]])
def test_a_doubled_row_is_refused(row):
    card = Scorecard(learn(new_loop()), 3)
    card.add(row)
    with pytest.raises(UsageError, match="not finished"):
        card.add(row)


def test_other_results_are_not_overwritten():
    _, state = two_tasks("run", {"lr": 1})
    text = Path("run/results.json").read_text()
    with pytest.raises(UsageError, match="another run"):
        Scorecard(restored(state), 3, "run", {"lr": 2})
    with pytest.raises(UsageError, match="another run"):
        Scorecard(restored(saved(learn(new_loop(seed=1))), seed=1), 3, "run", {"lr": 1})
    assert Path("run/results.json").read_text() == text
    Scorecard(learn(restored(state)), 3, "run", {"lr": 1}).add(ROWS[2])
    with pytest.raises(UsageError, match="is complete"):
        Scorecard(restored(state), 3, "run", {"lr": 1})


@pytest.mark.parametrize("strategy", [BalancedReview(Sequential()), GDumb()])
@pytest.mark.parametrize("buffer", [Reservoir(6), OnlineReservoir(6)])
def test_a_state_from_after_any_stage_goes_on_with_the_next(strategy, buffer):
    options = {"model": torch.nn.Linear(1, 1)} if strategy.from_scratch else {}

    def rest(loop):
        for task in range(loop.task, 3):
            for stage in loop.stages(task_data(task)):
                yield [x.tolist() for x, _ in stage.batches(4)]

    loop = new_loop(strategy, buffer, **options)
    stages, states = zip(*((batches, saved(loop, stage_done=True)) for batches in rest(loop)), strict=True)
    for number, state in enumerate(states):
        assert tuple(rest(restored(state, strategy, buffer, **options))) == stages[number + 1 :]


def test_a_stage_comes_again_with_a_warning_unless_that_was_asked_for():
    loop = learn(new_loop())
    next(loop.stages(task_data(1)))
    asked = saved(loop, stage_done=False)
    assert len(list(restored(asked).stages(task_data(1)))) == 2
    with pytest.warns(UserWarning, match="stage_done=True"):
        unsaid = saved(loop)
    for state in (unsaid, released(asked)):
        with pytest.warns(UserWarning, match="stage_done=True"):
            assert len(list(restored(state).stages(task_data(1)))) == 2
    saved(loop, stage_done=True)
    assert len(list(loop.stages(task_data(1)))) == 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"strategy": Concurrent()}, "strategy is"),
        ({"buffer": TaskBalanced(4)}, "buffer.capacity is 6"),
        ({"with_task": True}, "with_task"),
    ],
)
def test_the_state_of_another_method_is_refused(change, cause):
    state, loop = saved(learn(new_loop())), new_loop(**change)
    with pytest.raises(UsageError, match=cause):
        loop.load_state_dict(state)
    assert loop.task == 0
    loop.load_state_dict(state, strict=False)
    assert learn(loop).task == 2


def test_another_seed_is_remarked():
    with pytest.warns(UserWarning, match="replaces seed=1"):
        restored(released(saved(learn(new_loop()))), seed=1)
