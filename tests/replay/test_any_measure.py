"""Scores other than accuracy, a replay ratio, and sweeps over a user's function."""

import datetime
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    EXAMPLES,
    Digits,
    Killed,
    cli,
    digit_tasks,
    on,
    quiet_trainer,
    refused,
    results,
    same_weights,
    table,
    write_rows,
)
from support_sweeps import train_in_this_process
from torch import nn
from torch.utils.data import DataLoader

from cl_replay import BalancedReview, Concurrent, GDumb, ReplayLoop, Scorecard, Sequential
from cl_replay.errors import UsageError
from cl_replay.replay import Everything, OnlineReservoir, TaskBalanced
from cl_replay.training import fit_tasks

LOSSES = [[1.0, 5.0, 6.0], [3.0, 2.0, 4.0], [2.5, 4.0, 1.0]]


def finish(loop):
    list(loop.stages([0, 1]))


@pytest.mark.parametrize("sign", [1, -1])
def test_forgetting_is_a_change_for_the_worse_whichever_way_a_measure_runs(sign):
    loop = ReplayLoop(Concurrent(), Everything(), seed=0)
    settings = {"measure": "score", "higher_is_better": sign < 0}
    card = Scorecard(loop, 3, **settings)
    card.start(torch.full((3,), sign * 7.0), {"old": sign * 2.0})
    for task, row in enumerate(LOSSES):
        finish(loop)
        logged = card.add([sign * x for x in row], {"old": sign * (3.0 + task)})
        state, loop = loop.state_dict(), ReplayLoop(Concurrent(), Everything(), seed=0)
        loop.load_state_dict(state)
        card = Scorecard(loop, 3, **settings)
    expected = {"score": sign * 2.5, "forgetting": 1.75, "bwt": -5.5 / 3, "bwt_final": -1.75, "fwt": 2.5}
    assert card.metrics() == pytest.approx(expected | {"score_old": sign * 5, "score_old_change": sign * 3})
    assert logged["score/task_1"] == sign * 4


def test_a_score_that_cannot_be_meant_is_refused():
    loop = ReplayLoop(Concurrent(), Everything(), seed=0)
    for settings, message in (
        ({"measure": "wer"}, "say whether"),
        ({"measure": "seed"}, "do not use"),
        ({"higher_is_better": False}, "does not fit"),
    ):
        with pytest.raises(UsageError, match=message):
            Scorecard(loop, 2, **settings)
    card = Scorecard(loop, 2, measure="loss", higher_is_better=False)
    card.start(watched={"old": 1})
    finish(loop)
    for call, message in (
        (card.start, "before the first task"),
        (lambda: card.add([1]), "same sets"),
        (lambda: card.add([torch.nan]), "diverged"),
    ):
        with pytest.raises(UsageError, match=message):
            call()


@given(
    st.sampled_from([Concurrent(), Sequential(), BalancedReview(Sequential())]),
    st.floats(0.05, 0.8),
    st.integers(20, 50),
    st.integers(3, 30),
)
def test_the_share_is_exact_and_all_kept_samples_come_equally_often(strategy, share, size, capacity):
    loop = ReplayLoop(
        strategy, TaskBalanced(capacity), seed=0, memory_share=share, initial_memory=[(-1, n) for n in range(9)]
    )
    for task in range(2):
        replayed = 0
        for stage in loop.stages([(task, n) for n in range(size)]):
            epochs = [
                [tuple(map(int, row)) for batch in stage.batches(64) for row in zip(*batch, strict=True)]
                for _ in range(5)
            ]
            counts = Counter(row for epoch in epochs for row in epoch)
            kept = [
                counts[row] for part in stage.parts.values() for row in part if stage.is_review or row[0] < task
            ]
            assert not kept or max(kept) - min(kept) <= 1
            assert stage.is_review or all(counts[task, n] == 5 for n in range(size))
            replayed += sum(count for row, count in counts.items() if row[0] < task) / 5
        # A balanced review draws old and new kept samples together, so there the count is exact only on average.
        slack = 1 + len(kept) / 5 if isinstance(strategy, BalancedReview) else 0
        assert abs(replayed - size * share / (1 - share)) <= 0.5 + 1e-9 + slack


def test_draws_reach_lasting_workers_and_stale_ones_get_a_warning():
    loop = ReplayLoop(Concurrent(), Everything(), seed=0, memory_share=0.5, initial_memory=list(range(10, 18)))
    stage = next(loop.stages([0, 1, 2, 3]))
    loader, seen = DataLoader(stage, 8, num_workers=1, persistent_workers=True), []
    for epoch in range(2):
        stage.set_epoch(epoch)
        seen += next(iter(loader)).tolist()[4:]
    assert sorted(seen) == list(range(10, 18))
    with pytest.warns(UserWarning, match="set_epoch"):
        list(DataLoader(stage, 8)), list(DataLoader(stage, 8))


def test_a_share_that_cannot_be_kept_is_refused():
    for arguments, message in (
        ((Concurrent(), OnlineReservoir(4)), "not online"),
        ((GDumb(), Everything(), nn.Linear(1, 1)), "no new rows"),
    ):
        with pytest.raises(UsageError, match=message):
            ReplayLoop(*arguments, memory_share=0.1, seed=0)
    with pytest.raises(UsageError, match="replays no sample beside 2"):
        finish(ReplayLoop(Concurrent(), Everything(), memory_share=0.01, initial_memory=[5], seed=0))


@pytest.mark.parametrize("stages", [1, 3, 5])
def test_fit_tasks_goes_on_after_a_kill_and_draws_afresh(stages):
    train, test = digit_tasks(3)
    begun, epochs = [], []

    def run(folder, callbacks):
        torch.manual_seed(0)
        module = Digits()
        module.register_forward_pre_hook(lambda own, x: nn.functional.dropout(x[0], 0.2, own.training))
        loop = ReplayLoop(Sequential(), TaskBalanced(20), seed=0, memory_share=0.25)
        fit_tasks(module, loop, train, test, lambda _: quiet_trainer(*callbacks(), max_epochs=2), folder)
        return module, {key: x for key, x in results(folder).items() if key != "train_seconds"}

    def kill(*_):
        begun.append(1)
        if len(begun) == stages + 1:
            raise Killed

    with pytest.raises(Killed):
        run("broken", lambda: [on("on_train_end", kill)])
    resumed, found = run("broken", lambda: [on("on_train_end", kill)])
    whole, expected = run(
        "whole",
        lambda: [on("on_train_batch_start", lambda _, batch, n: epochs.append(batch[0].sum(1).sort().values))],
    )
    assert found == expected and same_weights(resumed, whole) and len(begun) == 7
    assert len(epochs[4]) == 8 and set(epochs[4].tolist()).isdisjoint(epochs[5].tolist())


FUNCTION = """
from pathlib import Path
from cl_replay import Concurrent, ReplayLoop, Scorecard
from cl_replay.replay import Everything

def train(seed, folder, rate, offset=0, fails=None, validation=0):
    with Path("calls").open("a") as calls:
        calls.write("x")
    if fails == "silently":
        return
    loop = ReplayLoop(Concurrent(), Everything(), seed=seed)
    card = Scorecard(loop, 2, folder, None, (), "validation" if validation else "test", "loss", False)
    for task in range(2):
        list(loop.stages([0]))
        card.add([abs(rate - 0.2) + offset * (1 + seed % 2) + task] * (task + 1), {"old": 9})
        assert fails != "loudly" or Path("mended").exists(), "no luck"
"""


def test_a_function_is_checked_and_its_runs_follow_its_settings(capsys, monkeypatch):
    train_in_this_process(monkeypatch)
    Path("checked_training.py").write_text(FUNCTION)
    Path("s.yaml").write_text(
        "function: checked_training.train\nseeds: 1\nvariants: {a: {rate: 0.1}, b: {rate: 1e-1, offset: 2}}"
    )
    assert "unexpected keyword argument 'rat'" in refused(capsys, "sweep", "s.yaml", "--rat", "1")
    assert "come to the same run" in refused(capsys, "sweep", "s.yaml", "--offset=2")
    cli("sweep", "s.yaml")
    [row] = [row for row in table(capsys, "runs/s") if (row["variant"], row["metric"]) == ("b", "loss")]
    assert float(row["difference_mean"]) == pytest.approx(2)


@pytest.mark.slow
def test_a_sweep_over_a_function(capsys):
    Path("own_training.py").write_text(FUNCTION)
    variants = "{a: {}, b: {offset: 1}, loud: {fails: loudly, rate: 0.2}, silent: {fails: silently, rate: 0.2}}"
    Path("s.yaml").write_text(
        f"function: own_training.train\nseeds: 2\nselect: {{seeds: 1}}\n"
        f"grid: {{rate: [0.1, 0.2, 0.4]}}\nvariants: {variants}"
    )
    with pytest.raises(SystemExit, match="4 of 8 runs did not finish"):
        cli("sweep", "s.yaml")
    out = capsys.readouterr().out
    assert "loud / seed 1: FAILED: AssertionError: no luck" in out
    assert re.search("silent / seed 0: FAILED: .*no results.json", out)
    assert (
        "Test loss (lower is better)" in out
        and "ACC" not in out
        and "percent" not in out
        and "tuned on test" not in out
    )
    [row] = [row for row in table(capsys, "runs/s") if (row["variant"], row["metric"]) == ("b", "loss")]
    assert (float(row["mean"]), float(row["difference_mean"])) == pytest.approx((2.5, 1.5))
    Path("mended").touch()
    with pytest.raises(SystemExit, match="2 of 4 runs did not finish"):
        cli("sweep", "s.yaml")
    assert len(Path("calls").read_text()) == 6 + 8 + 4
    cli("report", "runs/s", "--output=page.html", "--bold")
    assert "<b>1.0000 ± 0.0000</b>" in Path("page.html").read_text() and "old loss" in Path("page.html").read_text()
    Path("own_training.py").write_text(FUNCTION.replace("9", "8"))
    capsys.readouterr()
    cli("sweep", "s.yaml", "--dry_run")
    assert "finished " not in capsys.readouterr().out


def test_the_regression_example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    from bikes import train

    days = [datetime.date(2011 + month // 12, month % 12 + 1, day) for month in range(24) for day in (1, 2, 5)]
    same = dict.fromkeys(["hr", "workingday", "weathersit", "hum", "windspeed"], 1)
    # The count is the same all through a year, so a network that remembers the first is nearly right.
    write_rows(
        "hour.csv",
        [{"dteday": x, "yr": x.year - 2011, "temp": 0.5, "cnt": 100 * (x.year - 2010), **same} for x in days],
    )
    with Path("hour.csv").open("a") as file:
        file.write("\n")  # The published file has blank lines too.
    for kept in (0, 50):
        train(0, f"run{kept}", "hour.csv", kept)
    assert results("run0")["mae"] > 35 and results("run50")["mae"] < 10 and results("run0")["forgetting"] > 35
