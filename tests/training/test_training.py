import math

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint, ModelPruning, StochasticWeightAveraging
from lightning.pytorch.loggers import CSVLogger
from support import ALWAYS_REVIEW, TinyNet, fit, on, same_weights, tiny_model, tiny_stream, weights

from cl_replay import Concurrent, Finetune, Hybrid, Sequential
from cl_replay.errors import UsageError
from cl_replay.replay import FeatureDistance, GradientCosine, PerClass, TaskBalanced
from cl_replay.training.results import collect_results


def record_steps(steps):
    """For each optimizer step: the cursor, the rate, and whether there is any momentum."""

    def note(module, optimizer):
        moving = any(state["momentum_buffer"].any() for state in optimizer.state.values())
        steps.append(((module.cursor.task, module.cursor.stage), optimizer.param_groups[0]["lr"], moving))

    return on("on_before_optimizer_step", note)


@pytest.mark.parametrize("keep", [False, True])
def test_each_stage_starts_at_its_own_rate_with_fresh_state_unless_kept(npz, keep):
    steps = []
    model = tiny_model(Sequential(), learning={"keep_optimizer_state": keep})
    fit(model, tiny_stream(npz), record_steps(steps))
    # 40 samples at batch 16 are 3 steps an epoch, and 8 at batch 4 are 2.
    learning, review = [0.05] * 3 + [0.005] * 3, [0.01] * 2 + [0.001] * 2
    expected = learning + learning + review + learning + review + review
    assert [rate for _, rate, _ in steps] == pytest.approx(expected)
    fresh = [stage for stage, _, moving in steps if not moving]
    assert fresh == ([(0, 0), (1, 1), (2, 1), (2, 2)] if keep else sorted({stage for stage, *_ in steps}))
    assert model.history.samples_trained == 2 * (3 * 40 + 3 * 8)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_schedule_by_step_spans_each_stage(npz, accumulate):
    steps = []
    model = tiny_model(Finetune(), learning={"scheduler": "CosineAnnealingLR", "scheduler_interval": "step"})
    fit(model, tiny_stream(npz), record_steps(steps), accumulate_grad_batches=accumulate)
    length = 2 * math.ceil(3 / accumulate)
    cosine = [0.025 * (1 + math.cos(math.pi * step / length)) for step in range(length)]
    assert [rate for _, rate, _ in steps] == pytest.approx(cosine * 3)


@pytest.mark.parametrize(
    "learning",
    [
        {"optimizer": "adamw", "lr": 0.01, "scheduler": "OneCycleLR", "scheduler_args": {"max_lr": 0.02}},
        {"optimizer": "torch.optim.RMSprop", "lr": 0.002, "scheduler": "ReduceLROnPlateau"},
        {"optimizer": "LBFGS", "lr": 0.1, "optimizer_args": {"max_iter": 3}},
    ],
)
def test_other_optimizers_and_schedules_learn(npz, learning):
    from cl_replay.models import MLP

    model = tiny_model(Concurrent(), learning={**learning, "epochs": 5}, backbone=MLP([12]))
    assert fit(model, tiny_stream(npz)).metrics()["acc"] > 0.8
    assert model.history.samples_trained == 5 * (40 + 48 + 56)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_heads_outside_a_stage_do_not_change(npz, optimizer):
    heads = {}

    def note(module):
        layer = module.network.heads
        heads.setdefault(module.cursor.task, torch.column_stack([layer.weight, layer.bias]).detach())

    learning = {"optimizer": optimizer, "weight_decay": 0.1, "keep_optimizer_state": True}
    note(fit(tiny_model(Finetune(), learning), tiny_stream(npz), on("on_train_epoch_start", note)))
    for task in range(3):
        assert torch.equal((heads[task] != heads[task + 1]).any(1), torch.arange(6) // 2 == task)


@pytest.mark.parametrize("batch_norm", ["frozen", "update"])
@pytest.mark.parametrize(("memory", "batches"), [(0, []), (1, [1]), (5, [5]), (65, [33, 32])])
def test_reviews_of_awkward_sizes(memory, batches, batch_norm):
    x, y = np.random.default_rng(0).integers(256, size=(160, 4, 4), dtype=np.uint8), np.arange(160) % 4
    np.savez("data.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    reviewed = []
    note = on("on_train_batch_start", lambda m, b, _: m.stage_kind == "review" and reviewed.append(len(b.y)))
    review = {"epochs": 1, "batch_size": 64, "batch_norm": batch_norm}
    model = tiny_model(Sequential(), review=review, buffer=TaskBalanced(memory))
    assert fit(model, tiny_stream("data.npz", num_tasks=2), note).finished
    assert reviewed == batches


@pytest.mark.parametrize("batch_norm", ["frozen", "update"])
def test_batch_norm_in_review(npz, batch_norm):
    means = {}

    def note(module):
        means.setdefault((module.cursor.task, module.cursor.stage), module.network.backbone[1].running_mean.clone())

    fit(tiny_model(review={"batch_norm": batch_norm}), tiny_stream(npz), on("on_train_epoch_start", note))
    assert torch.equal(means[1, 1], means[2, 0]) == (batch_norm == "frozen")
    assert not torch.equal(means[2, 0], means[2, 1])


def test_statistics_are_reestimated_from_the_whole_memory(npz):
    model = fit(tiny_model(Finetune(), reestimate_batch_norm=True), stream := tiny_stream(npz))
    rows = torch.cat([40 * task + kept for task, kept in enumerate(model.memory.kept)])
    conv, norm = model.network.backbone[:2]
    expected = conv(model.network.normalize(stream.train.x[rows])).mean((0, 2, 3))
    torch.testing.assert_close(norm.running_mean, expected)
    assert norm.momentum == 0.1


def test_strategies_share_all_that_the_seed_decides(npz):
    runs = []
    for strategy in (Finetune(), Concurrent(), Sequential(), ALWAYS_REVIEW):
        starts = {}
        note = on("on_train_epoch_start", lambda m, starts=starts: starts.setdefault(m.cursor.task, weights(m)))
        torch.manual_seed(len(runs))
        model = fit(tiny_model(strategy, backbone=TinyNet(dropout=0.2)), tiny_stream(npz, augment=True), note)
        runs.append((model, starts))
    (first, first_starts), *others = runs
    for model, starts in others:
        assert model.layout.classes == first.layout.classes
        assert same_weights(starts[0], first_starts[0]) and same_weights(starts[1], first_starts[1])
        assert all(map(torch.equal, model.memory.kept, first.memory.kept))
        assert model.history.matrix[0] == first.history.matrix[0]
        assert not same_weights(model, first)
    assert not same_weights(fit(tiny_model(Finetune(), seed=1), tiny_stream(npz, augment=True)), first)


def test_evaluation_logging_and_probes_leave_training_alone(npz):
    def run(strategy, evaluate="task", **flags):
        model = tiny_model(strategy, backbone=TinyNet(dropout=0.2), evaluate=evaluate)
        return fit(model, tiny_stream(npz, augment=True), **flags)

    plain = run(Concurrent(), "never")
    assert plain.history.matrix == [[None] * 3] * 3
    assert same_weights(plain, run(Concurrent(), "stage", logger=CSVLogger("."), log_every_n_steps=1))
    for similarity in (GradientCosine(), FeatureDistance()):
        probed = run(Hybrid(similarity, max_reviews=0))
        assert len(probed.history.plans[2]["scores"][type(similarity).__name__]) == 2
        assert same_weights(plain, probed)
        assert "never reviewed" in collect_results(probed)["notes"][0]


def test_gradient_cosine_equals_a_direct_calculation(npz):
    expected = {}

    def gradient(module, rows):
        x, y = module.stream.train.take(rows)
        loss = torch.nn.functional.cross_entropy(module(x, int(y[0]) // 2), y % 2)
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, module.network.backbone.parameters())])

    def note(module):
        if module.cursor.task == 2 and not expected:
            module.eval()
            new = gradient(module, torch.arange(80, 120))
            for task, kept in enumerate(module.memory.kept):
                expected[str(task)] = float(torch.cosine_similarity(new, gradient(module, 40 * task + kept), 0))

    model = fit(tiny_model(), tiny_stream(npz), on("on_train_epoch_start", note))
    assert model.history.plans[2]["scores"]["GradientCosine"] == pytest.approx(expected, abs=1e-5)
    assert collect_results(model)["notes"] == []


def test_accuracy_after_each_stage(npz):
    history = fit(tiny_model(Sequential(), evaluate="stage"), tiny_stream(npz)).history
    assert [(at["task"], at["stage"]) for at in history.after_stage] == [
        (task, stage) for task in range(3) for stage in range(task + 1)
    ]
    assert history.after_stage[-1]["row"] == history.matrix[-1]


def test_results_report_the_real_memory(npz):
    assert collect_results(fit(tiny_model(buffer=PerClass(25)), tiny_stream(npz)))["memory"] == [40, 40, 40]


@pytest.mark.filterwarnings("ignore:`max_epochs` was not set")
def test_a_plain_trainer_trains_the_whole_stream(npz):
    model = tiny_model()
    Trainer(accelerator="cpu").fit(model, tiny_stream(npz))
    assert same_weights(model, fit(tiny_model(), tiny_stream(npz)))
    assert len(model.history.matrix) == 3


def test_a_plain_loader_is_refused():
    with pytest.raises(UsageError, match="needs datamodule=TaskStream"):
        Trainer(accelerator="cpu", max_epochs=-1).fit(tiny_model(), torch.utils.data.DataLoader([1]))


@pytest.mark.parametrize(
    ("callbacks", "flags", "message"),
    [
        ([], {"max_epochs": 5}, "max_epochs .* model.learning.epochs"),
        ([], {"min_epochs": 5}, "min_epochs .* model.learning.epochs"),
        ([], {"max_epochs": 1000}, "max_epochs"),
        ([], {"limit_val_batches": 0.5}, "limit_val_batches"),
        ([EMAWeightAveraging()], {}, "EMAWeightAveraging .* model.update"),
        ([type("Mine", (StochasticWeightAveraging,), {})(0.1)], {}, "Mine"),
        ([ModelPruning("l1_unstructured")], {}, "ModelPruning"),
        ([ModelCheckpoint(every_n_train_steps=2)], {}, "inside an epoch"),
        ([], {"limit_train_batches": 1}, "fast_dev_run"),
        ([], {"overfit_batches": 2}, "overfit_batches"),
        ([], {"val_check_interval": 5}, "model.evaluate"),
    ],
)
def test_flags_that_cannot_work_are_refused(npz, callbacks, flags, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny_model(), tiny_stream(npz), *callbacks, **flags)


@pytest.mark.parametrize("clip", [None, 0.5])
def test_mixed_precision_with_and_without_clipping(npz, clip):
    fused = set()
    note = on("on_before_optimizer_step", lambda _, optimizer: fused.add(bool(optimizer.defaults["fused"])))
    model = fit(tiny_model(Concurrent()), tiny_stream(npz), note, precision="bf16-mixed", gradient_clip_val=clip)
    assert fused == {clip is None}
    assert model.metrics()["acc"] > 0.7


def test_fast_dev_run_tries_every_stage(npz):
    steps = []
    fit(tiny_model(Sequential()), tiny_stream(npz), record_steps(steps), fast_dev_run=True)
    assert [stage for stage, *_ in steps] == [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2)]
