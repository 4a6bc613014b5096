import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from support import (
    Killed,
    TinyNet,
    fit,
    kill_at,
    on,
    outcome,
    results,
    run_python,
    same_weights,
    tiny_model,
    tiny_stream,
)

from cl_replay import Concurrent, Sequential
from cl_replay.checkpoints.run_state import AtomicCheckpointIO, read_checkpoint
from cl_replay.errors import UsageError
from cl_replay.replay import Reservoir
from cl_replay.training import Classifier, RunFolder

pytestmark = pytest.mark.counts_flops

RECIPES = {
    "sgd": {},
    "adam": {
        "optimizer": "Adam",
        "lr": 0.01,
        "keep_optimizer_state": True,
        "mixing": "share",
        "scheduler": "OneCycleLR",
        "scheduler_args": {"max_lr": 0.02},
        "scheduler_interval": "step",
    },
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_run_killed_in_any_epoch_resumes_exactly(npz, recipe):
    def run(*callbacks, **flags):
        settings = {"backbone": TinyNet(dropout=0.2), "buffer": Reservoir(20), "reestimate_batch_norm": True}
        model = tiny_model(learning=RECIPES[recipe], evaluate="stage", **settings)
        return fit(model, tiny_stream(npz, augment=True), *callbacks, **flags)

    starts = []
    run(RunFolder("whole"), on("on_train_epoch_start", lambda module: starts.append(module.global_step)))
    assert len(starts) == 10
    for start in starts:
        with pytest.raises(Killed):
            run(RunFolder(f"at{start}"), kill_at(start + 1))
        assert not results(f"at{start}")["complete"]
        run(RunFolder(), ckpt_path=f"at{start}/last.ckpt")
        assert outcome(f"at{start}") == outcome("whole")


def test_max_steps_never_counts_a_part_of_an_epoch(npz):
    whole = fit(tiny_model(), tiny_stream(npz), RunFolder("whole"))
    fit(tiny_model(), tiny_stream(npz), RunFolder("run"), max_steps=4)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 3
    for limit in (6, 8, 13, 1000):
        model = fit(tiny_model(), tiny_stream(npz), RunFolder(), ckpt_path="run/last.ckpt", max_steps=limit)
    assert same_weights(model, whole)
    assert outcome("run") == outcome("whole")


def test_max_time_stops_where_a_run_can_resume(npz):
    fit(tiny_model(), tiny_stream(npz), RunFolder("run"), max_time={"microseconds": 1})
    assert not results("run")["complete"]
    model = fit(tiny_model(), tiny_stream(npz), RunFolder(), ckpt_path="run/last.ckpt")
    assert same_weights(model, fit(tiny_model(), tiny_stream(npz)))


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
def test_a_checkpoint_from_inside_an_epoch_is_refused(npz):
    fit(tiny_model(), tiny_stream(npz), ModelCheckpoint(".", filename="cut"), max_steps=4)
    with pytest.raises(UsageError, match="inside an epoch"):
        fit(tiny_model(), tiny_stream(npz), ckpt_path="cut.ckpt")


def test_a_finished_run_trains_no_more(npz):
    fit(tiny_model(), tiny_stream(npz), RunFolder("run"))
    before, steps = (results("run"), outcome("run")), []
    note = on("on_train_batch_start", lambda *batch: steps.append(batch))
    fit(tiny_model(), tiny_stream(npz), RunFolder(), note, ckpt_path="run/last.ckpt")
    assert not steps
    assert (results("run"), outcome("run")) == before


def test_a_fork_equals_a_run_with_that_strategy(npz):
    fit(tiny_model(Concurrent()), tiny_stream(npz), RunFolder("parent", keep_task_checkpoints=True))
    before = outcome("parent")
    fork = fit(tiny_model(Sequential()), tiny_stream(npz), folder := RunFolder(), ckpt_path="parent/task-0.ckpt")
    assert same_weights(fork, fit(tiny_model(Sequential()), tiny_stream(npz)))
    assert results(folder.path)["forks"] == [{"at_task": 1, "changed": ["model.replay"]}]
    assert outcome("parent") == before
    with pytest.raises(UsageError, match=r"model\.seed was 0 and is now 1"):
        fit(tiny_model(Sequential(), seed=1), tiny_stream(npz), ckpt_path="parent/task-0.ckpt")


def test_a_fork_with_no_task_left_is_refused_before_it_writes(npz):
    fit(tiny_model(Concurrent()), tiny_stream(npz), RunFolder("parent", keep_task_checkpoints=True))
    with pytest.raises(UsageError, match=r"changing model\.replay would train nothing"):
        fit(tiny_model(Sequential()), tiny_stream(npz), RunFolder("fork"), ckpt_path="parent/task-2.ckpt")
    assert not Path("fork/results.json").exists()


def test_other_settings_or_data_are_refused_but_moved_data_is_not(npz):
    fit(tiny_model(), tiny_stream(npz), RunFolder("run"), max_steps=6)
    arrays = dict(np.load(npz))
    arrays["x_train"][7, 0, 0, 0] ^= 1
    np.savez("edited.npz", **arrays)
    for model, stream, flags, message in (
        (tiny_model(Sequential()), tiny_stream(npz), {}, "model.replay was .*Hybrid"),
        (tiny_model(review={"lr": 0.5}), tiny_stream(npz), {}, "model.review.lr was 0.01 and is now 0.5"),
        (tiny_model(), tiny_stream(npz, augment=True), {}, "data.augment"),
        (tiny_model(), tiny_stream("edited.npz"), {}, "the data differs"),
        (tiny_model(), tiny_stream(npz), {"accumulate_grad_batches": 2}, "trainer.accumulate_grad_batches"),
    ):
        with pytest.raises(UsageError, match=message):
            fit(model, stream, ckpt_path="run/last.ckpt", **flags)
    assert fit(tiny_model(), tiny_stream(shutil.copy(npz, "moved.npz")), ckpt_path="run/last.ckpt").finished


def test_a_checkpoint_loads_in_a_new_process_without_its_data(npz):
    model = fit(tiny_model(), stream := tiny_stream(shutil.copy(npz, "data.npz")), RunFolder("run")).eval()
    Path("data.npz").unlink()
    x = stream.test[0].x
    torch.save(x, "x.pt")
    script = """
import torch
from cl_replay.training import Classifier
model = Classifier.load_from_checkpoint("run/last.ckpt")
torch.save([model(torch.load("x.pt"), task) for task in range(3)], "logits.pt")
"""
    run_python("-c", script)
    for task, logits in enumerate(torch.load("logits.pt")):
        assert logits.shape == (14, 2)
        assert torch.equal(logits, model(x, task))


def test_a_backbone_object_must_be_given_again(npz):
    backbone = TinyNet().build([3, 8, 8])
    model = fit(tiny_model(backbone=backbone), tiny_stream(npz), RunFolder("run"))
    with pytest.raises(UsageError, match="pass backbone="):
        Classifier.load_from_checkpoint("run/last.ckpt")
    assert same_weights(Classifier.load_from_checkpoint("run/last.ckpt", backbone=backbone), model)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_save_is_reported_and_keeps_the_old_checkpoint(tmp_path, monkeypatch, code):
    path = tmp_path / "run" / "last.ckpt"
    AtomicCheckpointIO().save_checkpoint({"step": 1}, path)

    def fail(_):
        assert len(list(path.parent.iterdir())) == 2, "the new file is written beside the old one"
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=f"cannot write .*last.ckpt: {os.strerror(code)}"):
        AtomicCheckpointIO().save_checkpoint({"step": 2}, path)
    assert torch.load(path) == {"step": 1}
    assert list(path.parent.iterdir()) == [path]
