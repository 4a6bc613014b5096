"""What a run spends besides training: checkpoints, and operator calls."""

import runpy
import signal

import pytest
from support import ROOT, fit, on, outcome, tiny_model, tiny_stream

from cl_replay import Concurrent
from cl_replay.checkpoints.run_state import AtomicCheckpointIO
from cl_replay.training import RunFolder
from cl_replay.training.trainer import pacing
from cl_replay.training.trainer.pacing import WORK_PER_WRITE


@pytest.fixture
def writes(monkeypatch):
    """A clock on which a write takes a second, and the epoch of each write."""
    clock, save = type("Clock", (list,), {"now": 0.0})(), AtomicCheckpointIO.save_checkpoint

    def slow_save(self, checkpoint, *args, **kwargs):
        clock.now += 1
        clock.append(checkpoint["global_step"])
        save(self, checkpoint, *args, **kwargs)

    monkeypatch.setattr(AtomicCheckpointIO, "save_checkpoint", slow_save)
    monkeypatch.setattr(pacing, "WORK_PER_WRITE", WORK_PER_WRITE)
    monkeypatch.setattr(pacing, "time", type("Time", (), {"monotonic": lambda: clock.now}))
    return clock


def run(npz, writes, *callbacks, folder="run", seconds=None, epoch=9, **flags):
    """Twelve epochs of one step."""
    tick = on("on_train_batch_start", lambda *_: setattr(writes, "now", writes.now + epoch))
    model = tiny_model(Concurrent(), learning={"epochs": 4, "batch_size": 99})
    return fit(model, tiny_stream(npz), tick, *callbacks, RunFolder(folder, checkpoint_seconds=seconds), **flags)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0, 5, 10, 12]),
        ({"epoch": 40}, range(13)),
        ({"seconds": 0}, range(13)),
        ({"seconds": 60}, [0, 7, 12]),
        ({"max_steps": 3}, range(4)),
    ],
)
def test_a_checkpoint_is_written_once_forty_times_its_cost_is_at_risk(npz, writes, settings, expected):
    run(npz, writes, **settings)
    assert writes == list(expected)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_signal_saves_the_epochs_since_the_last_checkpoint(npz, writes, number):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell has a background job ignore it.
    before = signal.getsignal(number)
    stop = on("on_train_batch_start", lambda module, *_: module.global_step == 2 and signal.raise_signal(number))
    with pytest.raises(SystemExit):
        run(npz, writes, stop)
    assert writes == [0, 3]
    signal.signal(number, before)  # Lightning ignores Ctrl-C once it has begun to exit.
    run(npz, writes, ckpt_path="run/last.ckpt"), run(npz, writes, folder="whole")
    assert outcome("run") == outcome("whole") and signal.getsignal(number) == before


@pytest.fixture
def counter(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return runpy.run_path(str(ROOT / "scripts" / "count_operators.py"))


@pytest.mark.parametrize("network", ["online", "mlp", pytest.param("resnet", marks=pytest.mark.slow)])
def test_a_step_makes_few_more_calls_than_the_bare_loops(counter, network):
    ours, bare = (counter["calls_of_work"](counter[each], network, ".") for each in ("ours", "bare"))
    # Three are Lightning's, and most others scale the samples and mask the logits.
    assert bare <= ours <= bare + {"online": 40}.get(network, 20)


@pytest.mark.slow
def test_no_presets_step_waits_for_a_gpu_or_makes_more_calls_than_the_manual_says(counter):
    rows = (
        line.split("|") for line in (ROOT / "docs" / "speed.md").read_text().splitlines() if line.startswith("| `")
    )
    stated = {name: row[-2] for row in rows for name in row[1].replace("`", "").replace(",", "").split()}
    for name in counter["PRESETS"]:
        calls, waits = counter["step_of_preset"](name, ".")
        assert not waits and calls <= 1.02 * int(stated[name].replace(",", "")), name
