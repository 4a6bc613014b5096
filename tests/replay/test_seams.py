"""What a part can do besides giving a loss: own a module, end a task, hold out, log, look inside and rewrite."""

import csv
from pathlib import Path

import pytest
import torch
from support import (
    LOOPBACK,
    TinyNet,
    cli,
    dump,
    fit,
    on,
    results,
    run_python,
    same_weights,
    tiny_model,
    tiny_stream,
)
from torch import nn
from torch.nn.functional import cosine_similarity

from cl_replay import BalancedReview, Concurrent, Finetune, GDumb, Joint, replay
from cl_replay.errors import UsageError
from cl_replay.inference.export import export
from cl_replay.models import MLP, Cosine
from cl_replay.replay import Penalty, Update
from cl_replay.training import Classifier, RunFolder, extend


class Projected(Penalty):
    """From the second task on, a projection of an inner layer keeps to the teacher's."""

    needs_teacher, needs_layers = True, ("2",)

    def build(self, network):
        return nn.Linear(network.num_features, network.num_features)

    def penalty(self, batch):
        if batch.teacher is None:
            return 0.0
        gap = (batch.step.module(batch.layers["2"].flatten(1)) - batch.teacher.layers["2"].flatten(1)).square()
        batch.step.log("gap", gap.mean())
        return gap.mean()


class Shift(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(outputs), requires_grad=False)

    def forward(self, logits):
        return logits + self.shift


class Calibrated(Update):
    """Fits a shift of the logits to every fourth sample, and freezes the first layer for the second task."""

    changes_logits = True

    def build(self, network):
        return Shift(network.num_outputs)

    def hold_out(self, view):
        return torch.arange(view.size) % 4 == 0

    def before_task(self, view):
        if view.task:
            (view.network.freeze if view.task == 1 else view.network.unfreeze)(view.network.backbone[0])

    def after_task(self, view):
        shift = view.module.shift.requires_grad_(True)
        with torch.enable_grad():
            for batch in map(view.outputs, view.only("held_out").batches()):
                [gradient] = torch.autograd.grad(nn.functional.cross_entropy(batch.logits, batch.y), shift)
                shift.data -= gradient
        view.log("shift", shift.requires_grad_(False).abs().max())


class Counted(Update):
    """Counts in a column how often each kept sample was trained on."""

    def on_store(self, view):
        return {"times": torch.zeros(view.size)}

    def after_step(self, step):
        if "times" in step.batch.columns:
            step.write("times", step.batch, step.batch.columns["times"] + 1)


def all_seams(**settings):
    return tiny_model(Concurrent(), objective=Projected(), update=[Calibrated(), Counted()], **settings)


def test_a_parts_module_is_trained_saved_and_leaves_the_other_initial_weights_alone(npz):
    starts = []
    note = on("on_fit_start", lambda module: starts.append({k: x.clone() for k, x in module.state_dict().items()}))
    model = fit(tiny_model(objective=Projected()), tiny_stream(npz), note, RunFolder("run"))
    fit(tiny_model(), tiny_stream(npz), note, max_steps=1)
    own = starts[0].keys() - starts[1].keys()
    assert len(own) == 2 and same_weights({name: starts[0][name] for name in starts[1]}, starts[1])
    assert not any(torch.equal(starts[0][name], model.state_dict()[name]) for name in own)
    assert same_weights(model, Classifier.load_from_checkpoint("run/last.ckpt"))


def test_a_module_that_changes_logits_is_evaluated_and_exported(npz):
    stream = tiny_stream(npz, scenario="class")
    model = fit(all_seams(), stream).eval()
    (x, y), network = stream.test[0], model.network
    expected = network.heads(network.features(x)) + network.parts["update 0"].shift
    assert network.parts["update 0"].shift.abs().max() > 0.01
    assert model.history.matrix[-1][0] == pytest.approx(float((expected.argmax(1) == y).double().mean()))
    export(model, "model.pt2")
    torch.testing.assert_close([torch.export.load("model.pt2").module()(x), model(x)], [expected] * 2)


@pytest.mark.parametrize("step", [3, 7, 11, 16])
def test_all_of_them_resume_exactly(npz, step):
    def run(*callbacks, **flags):
        return fit(all_seams(head=Cosine()), tiny_stream(npz, augment=True), *callbacks, **flags)

    run(RunFolder("run"), max_steps=step)
    resumed, whole = run(ckpt_path="run/last.ckpt"), run()
    assert same_weights(resumed, whole) and resumed.history.state_bytes == whole.history.state_bytes
    torch.testing.assert_close(resumed.method.stored_columns.saved(), whole.method.stored_columns.saved())


@pytest.mark.slow
def test_all_of_them_give_one_processs_weights_under_ddp(config):
    flags = ["fit", "--config", config, "--model.backbone.batch_norm=false", "--data.scenario=class"]
    flags += [
        "--model.objective=test_seams.Projected",
        "--model.update=[test_seams.Calibrated, test_seams.Counted]",
    ]
    flags += ["--model.replay=Concurrent", "--model.head=Cosine"]
    cli(*flags, "--run_dir=one", *dump("one"))
    cli(*flags, "--run_dir=begun", "--trainer.max_steps=8")  # Inside task 1, whose first layer is frozen.
    env = LOOPBACK
    for name, start in (
        ("two", flags),
        ("resumed", ["fit", "--ckpt_path=begun/last.ckpt", "--trainer.max_steps=-1"]),
    ):
        run_python("-m", "cl_replay", *start, "--trainer.devices=2", f"--run_dir={name}", *dump(name), env=env)
        one, first, second = (torch.load(f"{each}.pt")["weights"] for each in ("one-0", f"{name}-0", f"{name}-1"))
        assert same_weights(first, second)
        torch.testing.assert_close(first, one, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("strategy", "buffer", "kept"),
    [
        (Finetune(), replay.PerClass(0), [0, 0, 0]),
        (BalancedReview(), replay.PerClass(4), [8, 16, 24]),
        (Concurrent(), replay.OnlineReservoir(10), [10, 10, 10]),
        (Joint(), replay.PerClass(4), [40, 80, 120]),
    ],
)
def test_after_task_sees_the_whole_task_and_the_memory_before_evaluation(npz, strategy, buffer, kept):
    stream, seen = tiny_stream(npz, scenario="class"), []

    class Look(Update):
        def after_task(self, view):
            x, replayed = (torch.cat([getattr(b, name) for b in view.batches()]) for name in ("x", "replayed"))
            assert torch.equal(x[~replayed], stream.train.x[40 * view.task :][:40])
            assert torch.equal(next(view.only("new").batches(99)).x, x[~replayed])
            memory = view.only("memory")
            assert replayed.sum() == sum((batch.task < view.task).sum() for batch in memory.batches())
            seen.append(memory.size)
            view.network.heads.bias[0] = 1e3

    model = fit(tiny_model(strategy, buffer=buffer, update=Look()), stream)
    assert seen == kept and model.history.matrix[-1] == [0.5, 0, 0]


@pytest.mark.parametrize("retrieval", [None, replay.Uniform(4)])
def test_held_out_samples_are_in_no_step_of_their_task(npz, retrieval):
    held, trained = {}, {0: set(), 1: set(), 2: set()}

    class Watch(Calibrated):
        def after_step(self, step):
            batches = [step.batch, *([step.draw(99)] if step.memory_size else [])]
            trained[step.task] |= {x.numpy().tobytes() for batch in batches for x in batch.x}

        def after_task(self, view):
            held[view.task] = {x.numpy().tobytes() for batch in view.only("held_out").batches() for x in batch.x}

    fit(tiny_model(BalancedReview(), update=Watch(), retrieval=retrieval), tiny_stream(npz))
    assert [len(held[task]) for task in range(3)] == [10, 12, 14]
    assert (
        [len(trained[task] - held[task]) for task in range(3)] == [30, 36, 42] == list(map(len, trained.values()))
    )


def test_a_frozen_layer_keeps_its_weights_and_statistics_until_it_is_unfrozen(npz):
    class Freeze(Update):
        def before_task(self, view):
            if view.task:
                (view.network.freeze if view.task == 1 else view.network.unfreeze)(view.network.backbone)

    states = []
    note = on(
        "on_validation_end",
        lambda m: states.append({k: x.clone() for k, x in m.network.backbone.state_dict().items()}),
    )
    fit(tiny_model(Concurrent(), update=Freeze()), tiny_stream(npz), note)
    assert same_weights(states[0], states[1])
    assert not any(torch.equal(states[1][name], states[2][name]) for name in states[1])


def test_logged_values_reach_the_loggers_even_from_a_short_run(config):
    flags = ["--model.objective=test_seams.Projected", "--model.update=test_seams.Calibrated"]
    cli("fit", "--config", config, *flags, "--model.replay=Concurrent", "--run_dir=run")
    rows = list(csv.DictReader(Path("run/metrics.csv").read_text().splitlines()))
    assert [sum(bool(row[name]) for row in rows) for name in ("train/gap", "train/shift")] == [4, 3]


def test_inner_layers_are_those_before_an_in_place_activation(npz):
    gaps = []

    class Look(Penalty):
        needs_layers = ("1",)

        def penalty(self, batch):
            network = batch.step.network
            gaps.append((batch.layers["1"] - network.backbone[:2](network.normalize(batch.inputs))).abs().max())
            return 0.0

    for frozen in (False, True):
        fit(
            tiny_model(Finetune(), backbone=MLP([8, 8]), objective=Look(), freeze_backbone=frozen), tiny_stream(npz)
        )
    assert len(gaps) == 36 and max(gaps) == 0


def test_a_changed_batch_is_the_one_that_is_trained_on(npz):
    class Invert(Update):
        def change_batch(self, batch, step):
            return batch.replace(x=255 - batch.x)

    invert = on("on_train_batch_start", lambda module, batch, _: batch.x.copy_(255 - batch.x))
    by_hand = fit(tiny_model(Concurrent()), tiny_stream(npz), invert)
    assert same_weights(fit(tiny_model(Concurrent(), update=Invert()), tiny_stream(npz)), by_hand)


@pytest.mark.parametrize(
    "settings", [{}, {"retrieval": replay.Uniform(5)}, {"buffer": replay.OnlineReservoir(120)}]
)
def test_a_rewritten_column_is_seen_by_later_steps_and_views(npz, settings):
    expected, found = {}, {}

    class Watch(Counted):
        def after_step(self, step):
            super().after_step(step)
            for x in step.batch.x[step.batch.replayed]:
                expected[x.numpy().tobytes()] = expected.get(x.numpy().tobytes(), 0) + 1

        def after_task(self, view):
            for batch in view.only("memory").batches():
                found.update(
                    zip((x.numpy().tobytes() for x in batch.x), batch.columns["times"].tolist(), strict=True)
                )

    fit(
        tiny_model(Concurrent(), {"epochs": 1 if "buffer" in settings else 3}, update=Watch(), **settings),
        tiny_stream(npz),
    )
    assert max(expected.values()) > 2 and {key: times for key, times in found.items() if times} == expected


class Steepest(replay.OnlineBuffer):
    """Keeps the samples whose gradients were longest."""

    def observe_step(self, slots, step):
        scores, places = step.state.setdefault("scores", torch.full((self.capacity,), -1.0)), []
        if len(slots):
            assert torch.equal(step.kept([len(slots) - 1, 0]).y, torch.from_numpy(slots.labels[[-1, 0]]))
        for row in torch.arange(len(step.batch.y)).split(1):
            length, weakest = step.gradient(step.batch.take(row))[-1].norm(), int(scores.argmin())
            places.append(weakest if length > scores[weakest] else -1)
            scores[weakest] = max(length, scores[weakest])
        return places


def test_an_online_buffer_chooses_by_the_network_without_moving_it_and_resumes(npz):
    def run(*callbacks, strategy=Concurrent(), buffer=Steepest(6), **flags):
        return fit(
            tiny_model(strategy, buffer=buffer, reestimate_batch_norm=False), tiny_stream(npz), *callbacks, **flags
        )

    run(RunFolder("run"), max_steps=10)
    whole, resumed = run(), run(ckpt_path="run/last.ckpt")
    assert same_weights(whole, resumed) and whole.history.state_bytes == 6 * 4 and sum(whole.memory.sizes) == 6
    measured, plain = (run(strategy=Finetune(), buffer=each) for each in (Steepest(6), replay.OnlineReservoir(6)))
    assert same_weights(measured, plain) and measured.history.samples_trained == plain.history.samples_trained
    with pytest.raises(UsageError, match="must define observe"):
        run(strategy=GDumb())


def test_some_rows_of_the_outputs_can_be_taken_and_written(npz):
    class Marks(Penalty, Counted):
        needs_teacher = True

        def after_step(self, step): ...

        def penalty(self, batch):
            if batch.task:
                first = batch.take(batch.y == 0)
                assert torch.equal(first.teacher.logits, batch.teacher.logits[batch.y == 0])
                batch.step.write("times", first, torch.ones(len(first.y)))
            return 0.0

    stream = tiny_stream(npz)
    model = fit(tiny_model(Concurrent(), objective=Marks()), stream)
    columns = model.method.stored_columns.lookup(kept := model.memory.kept[0], "cpu")
    assert torch.equal(columns["times"] == 1, stream.labels(0)[kept] == 0)


def test_state_bytes_counts_teachers_averages_modules_and_what_a_part_declares(npz):
    class Declares(Update):
        def after_task(self, view): ...

        def state_bytes(self, state):
            return 7

    def stored(**settings):
        return fit(tiny_model(backbone=MLP([5]), **settings), tiny_stream(npz)).history.state_bytes

    floats = 4 * (192 * 5 + 5 + 5 * 6 + 6 + 3 + 3)  # Two layers, and the mean and deviation of three channels.
    masks = 2 * 3 * 6
    assert [stored(), stored(update=Declares())] == [0, 7]
    assert stored(update=replay.WeightAverage()) == floats + 4
    assert stored(objective=replay.LiveDistillation()) == floats + masks
    assert stored(objective=Projected()) == floats + masks + 2 * 4 * (5 * 5 + 5)


@pytest.mark.parametrize("scenario", ["task", "class", "domain"])
def test_a_cosine_head_scores_by_angle_and_idle_rows_stay(npz, scenario):
    rows, stream = [], tiny_stream(npz, scenario=scenario)
    note = on("on_validation_end", lambda module: rows.append(module.network.heads.weight.detach().clone()))
    model = fit(tiny_model(Finetune(), head=Cosine(5)), stream, note).eval()
    x, heads = stream.test[0].x, model.network.heads
    cosines = cosine_similarity(model.network.features(x)[:, None], heads.weight, dim=2)
    torch.testing.assert_close(model(x), heads.scale * cosines[:, : model(x).shape[1]])
    assert heads.scale != 5 and torch.equal(rows[0][:2], rows[2][:2]) == (scenario == "task")


def test_the_head_and_a_parts_module_grow_in_an_extension(npz):
    stream = tiny_stream(npz, scenario="class", num_tasks=2, class_order=[0, 1, 2, 3])
    parent = fit(all_seams(head=Cosine()), stream, RunFolder("parent")).network
    starts = []
    note = on(
        "on_fit_start", lambda module: starts.append({k: x.clone() for k, x in module.network.state_dict().items()})
    )
    fit(*extend("parent", npz, class_order=[4, 5]), note, RunFolder("child"))
    for name in ("heads.weight", "parts.update 0.shift"):
        assert len(starts[0][name]) == 6 and torch.equal(starts[0][name][:4], parent.state_dict()[name])
    assert starts[0]["heads.scale"] == parent.heads.scale and len(results("child")["matrix"]) == 3


def part(**members):
    return type("Own", (Update,), {"gradient": lambda self, step: None, **members})()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"update": part(needs_layers=["conv"])}, "'conv' is unknown"),
        ({"buffer": type("Both", (replay.OnlineReservoir, Counted), {})(9)}, "not called as a part"),
        ({"update": part(needs_layers="0")}, "list of names"),
        ({"update": part(changes_logits=True)}, "must return an nn.Module"),
        ({"update": part(hold_out=lambda _, view: torch.arange(3))}, "a bool for each of 40"),
        ({"update": part(hold_out=lambda _, view: torch.ones(view.size).bool())}, "is held out"),
        ({"update": Calibrated(), "buffer": replay.OnlineReservoir(9)}, "none can be held out"),
        ({"update": part(change_batch=lambda _, batch, step: batch.x)}, "must return a Batch"),
        ({"update": part(after_task=lambda _, view: {"x": torch.zeros(1)})}, "cannot record columns"),
        ({"update": part(after_task=lambda _, view: view.log("loss", 1))}, "another name"),
        ({"update": part(after_task=lambda _, view: view.log("all", torch.ones(2)))}, "one number"),
        ({"update": part(after_step=lambda _, step: step.write("x", step.batch, step.batch.y))}, "no on_store"),
        (
            {
                "update": part(
                    before_task=lambda _, view: [*map(view.network.freeze, view.network.children())] and {}
                )
            },
            "every weight is frozen",
        ),
        ({"update": part(before_task=lambda _, view: view.network.freeze(TinyNet()))}, "network's layers"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(npz, settings, reason):
    with pytest.raises(UsageError, match=reason):
        fit(tiny_model(**settings), tiny_stream(npz))
