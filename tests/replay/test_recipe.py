import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import fit, tiny_model, tiny_stream

from cl_replay.errors import UsageError
from cl_replay.replay import Recipe


def epoch(new, memory, **settings):
    return Recipe(**settings).batches(new, memory, torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("mixing", "new", "memory", "steps", "replayed"),
    [
        ("union", 1000, 10, 16, 10),
        ("union", 20, 1000, 16, 1000),
        ("repeat", 1000, 10, 32, 1000),
        ("repeat", 20, 1000, 16, 1000),
        ("share", 1000, 10, 32, 1000),
        ("share", 20, 1000, 1, 20),
    ],
)
def test_steps_are_as_documented(mixing, new, memory, steps, replayed):
    batches = epoch(new, memory, mixing=mixing, batch_size=64)
    rows = torch.cat(batches)
    assert sorted(rows[rows < new].tolist()) == list(range(new))
    assert (len(batches), (rows >= new).sum()) == (steps, replayed)


@given(
    st.sampled_from(["union", "repeat", "share"]),
    st.integers(1, 200),
    st.integers(0, 200),
    st.integers(2, 70),
)
def test_new_samples_come_once_and_replayed_ones_evenly(mixing, new, memory, batch_size):
    counts = torch.cat(epoch(new, memory, mixing=mixing, batch_size=batch_size)).bincount(minlength=new + memory)
    assert len(counts) == new + memory
    assert (counts[:new] == 1).all()
    assert not memory or counts[new:].max() - counts[new:].min() <= (mixing == "share")


def test_a_share_of_each_batch_is_memory():
    batches = epoch(60, 7, mixing="share", memory_share=0.25, batch_size=16)
    assert [(len(batch), int((batch >= 60).sum())) for batch in batches] == [(16, 4)] * 5


@pytest.mark.parametrize(("count", "sizes"), [(129, [64, 33, 32]), (159, [64, 48, 47]), (160, [64, 64, 32])])
def test_no_batch_is_under_half_the_size(count, sizes):
    assert [len(batch) for batch in epoch(0, count, batch_size=64)] == sizes


@pytest.mark.parametrize(("arguments", "peaks"), [({}, [0.3, 0.03]), ({"max_lr": 0.5}, [0.5, 0.05])])
def test_one_cycle_peaks_at_lr_unless_told_otherwise(arguments, peaks):
    recipe = Recipe(epochs=10, lr=0.3, scheduler="OneCycleLR", scheduler_args=arguments)
    head, backbone = torch.nn.Linear(1, 1).parameters()
    optimizer = recipe.build_optimizer([{"params": [head]}, {"params": [backbone], "lr": 0.03}])
    scheduler = recipe.build_scheduler(optimizer, 1)
    for _ in range(2):  # The third of ten steps is the peak.
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx(peaks)


@pytest.mark.parametrize(
    ("settings", "ignored"),
    [
        ({"lr": 0.01}, []),
        ({"scheduler_args": {"max_lr": 0.1}}, []),
        ({"lr": 0.01, "scheduler_args": {"max_lr": 0.1}}, ["model.learning.lr"]),
        ({"momentum": 0.5}, ["model.learning.momentum"]),
        ({"momentum": 0.5, "scheduler_args": {"cycle_momentum": False}}, []),
    ],
)
def test_a_setting_that_the_scheduler_overrides_gets_a_note(npz, settings, ignored):
    model = fit(tiny_model(learning={"scheduler": "OneCycleLR", **settings}), tiny_stream(npz, num_tasks=1))
    assert [note.split()[0] for note in model.notes() if "has no effect" in note] == ignored


def test_fused_sgd_takes_a_late_first_gradient():
    def run(fuse):
        early, late = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
        optimizer = Recipe().build_optimizer([early, late], fuse)
        assert bool(optimizer.defaults["fused"]) == fuse
        for used in ([early], [early, late], [early, late]):
            optimizer.zero_grad()
            sum(parameter.square().sum() for parameter in used).backward()
            optimizer.step()
        return early, late

    torch.testing.assert_close(run(True), run(False))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": "Adamm"}, "did you mean 'adam'"),
        ({"optimizer_args": {"nestrov": True}}, "nestrov"),
        ({"scheduler": "StepLR"}, "step_size"),
        ({"scheduler_args": {"gamma": 0.5}}, "need a scheduler"),
        ({"lr": -1}, "learning rate"),
        ({"epochs": 0}, "epochs"),
        ({"memory_share": 1}, "memory_share"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        Recipe(**settings).check("model.review")
