"""What is accepted has its effect, and a method does what it says."""

import copy
from pathlib import Path

import numpy as np
import optuna
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from support import TinyNet, fit, on, results, same_weights, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, Finetune, Hybrid, ReplayLoop, replay
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import MLP, ResNet18
from cl_replay.replay import Penalty, Recipe, Update
from cl_replay.training import Classifier, RunFolder


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda: Classifier(learning=[Recipe(), Recipe()]), "learning"),
        (lambda: Classifier(freeze_backbone="no"), "freeze_backbone"),
        (lambda: Classifier(objective=replay.Distillation), "objective"),
        (lambda: Hybrid(similarity="GradientCosine"), "similarity"),
        (lambda: Recipe(lr="1e-3"), "lr"),
        (lambda: Recipe(decay_at=20), "decay_at"),
        (lambda: replay.PerClass(2.5), "samples"),
        (lambda: MLP([8, "8"]), "hidden"),
        (lambda: TaskStream(corrupt_test="false"), "corrupt_test"),
        (lambda: ReplayLoop(Concurrent(), with_task="no"), "with_task"),
    ],
)
def test_an_argument_of_the_wrong_type_is_refused_by_name(build, named):
    with pytest.raises(UsageError, match=named):
        build()


def test_numpy_values_lists_and_paths_stand_for_their_like(npz):
    learning = {"lr": np.float32(0.5), "decay_at": [1], "epochs": np.int64(2)}
    stream = tiny_stream(Path(npz), class_order=range(6), classes_per_task=(2, 2, 2))
    loose = fit(tiny_model(learning=learning, backbone=MLP(np.array([4]))), stream)
    plain = fit(tiny_model(learning={"lr": 0.5}, backbone=MLP([4])), tiny_stream(npz, class_order=[*range(6)]))
    assert same_weights(loose, plain)


@pytest.mark.parametrize("held", ["on the part", "in its state", "in a closure"])
def test_weights_that_no_optimizer_holds_are_refused(npz, held):
    outer = nn.Parameter(torch.ones(12))

    class Scaled(Penalty):
        def __init__(self):
            self.own = nn.Parameter(torch.ones(12))

        def penalty(self, batch):
            kept = batch.step.state.setdefault("scale", torch.ones(12, requires_grad=True))
            scale = {"on the part": self.own, "in its state": kept, "in a closure": outer}[held]
            return (scale * batch.features).square().mean()

    with pytest.raises(UsageError, match="never trained"):
        fit(tiny_model(objective=Scaled()), tiny_stream(npz))


@pytest.mark.parametrize("write", [lambda c: c["stored"].mul_(2), lambda c: c.update(stored=c["stored"] * 2)])
@pytest.mark.parametrize("where", ["step", "draw", "view"])
def test_a_write_to_a_batchs_columns_is_refused(npz, write, where):
    class Writes(Update):
        def after_step(self, step):
            if step.task and where != "view":
                write((step.batch if where == "step" else step.draw(2)).columns)

        def before_task(self, view):
            for batch in view.batches() if view.task and where == "view" else ():
                write(batch.columns)

    with pytest.raises(UsageError, match="stored"):
        fit(tiny_model(Concurrent(), objective=replay.DERPlusPlus(), update=Writes()), tiny_stream(npz))


def test_a_write_to_the_columns_of_a_step_with_two_passes_is_refused(npz):
    class Writes(Update):
        def on_store(self, view):
            return {"marks": torch.zeros(view.size)}

        def after_step(self, step):
            if step.task:
                step.batch.columns["marks"].add_(1)

    with pytest.raises(UsageError, match="marks"):
        fit(tiny_model(Concurrent(), update=Writes(), retrieval=replay.Uniform(3, loss="sum")), tiny_stream(npz))


def test_finite_half_precision_weights_are_not_taken_for_divergence(npz):
    backbone = nn.Flatten()
    backbone.large = nn.Parameter(torch.full((100,), 1000.0))  # Their sum is beyond float16.
    assert fit(tiny_model(Finetune(), backbone=backbone), tiny_stream(npz), precision="16-true").finished


def test_on_store_with_a_buffer_that_keeps_nothing_is_refused(npz):
    class Fisher(Update):
        def on_store(self, view): ...

    with pytest.raises(UsageError, match="keeps none"):
        fit(tiny_model(update=Fisher(), buffer=replay.PerClass(0)), tiny_stream(npz))


@pytest.mark.parametrize(("settings", "count"), [({}, 3), ({"evaluate": "end"}, 1), ({"evaluate": "stage"}, 8)])
def test_validation_hooks_fire_around_each_evaluation_with_its_accuracy(npz, settings, count):
    started, heard = [], []
    start = on("on_validation_start", lambda module: started.append(len(heard)))
    end = on("on_validation_end", lambda module: heard.append(float(module.trainer.callback_metrics["acc"])))
    model = fit(tiny_model(**settings), tiny_stream(npz), start, end)
    assert started == list(range(count)) and heard[-1] == pytest.approx(model.metrics()["acc"])
    assert same_weights(model, fit(tiny_model(evaluate="never"), tiny_stream(npz)))


def test_a_pruner_stops_a_poor_trial_after_its_first_task(npz):
    def objective(trial):
        def report(module):
            trial.report(float(module.trainer.callback_metrics["acc"]), module.current_epoch)
            if trial.should_prune():
                raise optuna.TrialPruned

        return fit(tiny_model(), tiny_stream(npz), on("on_validation_end", report)).metrics()["acc"]

    study = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(lower=1.01))
    study.optimize(objective, 1)
    assert study.trials[0].state == optuna.trial.TrialState.PRUNED and len(study.trials[0].intermediate_values) == 1


def test_a_checkpoint_that_is_saved_when_validation_ends_resumes(npz):
    saver = ModelCheckpoint("saved", "{task:.0f}", save_top_k=-1, save_on_train_epoch_end=False)
    whole = fit(tiny_model(), tiny_stream(npz), saver)
    assert same_weights(whole, fit(tiny_model(), tiny_stream(npz), ckpt_path="saved/task=1.ckpt"))


def test_what_a_validation_hook_logs_is_kept(npz):
    model = fit(
        tiny_model(), tiny_stream(npz), on("on_validation_epoch_end", lambda module: module.log("own", 7.0))
    )
    assert model.trainer.callback_metrics["own"] == 7


@pytest.mark.parametrize("optimizer", ["SGD", "Adam"])
@pytest.mark.parametrize("what", ["grad", "data"])
def test_a_round_trip_through_a_flat_vector_changes_nothing(npz, optimizer, what):
    class Flat(Update):
        def __init__(self, acts: bool):
            self.acts = acts

        def gradient(self, step):
            for parameter in step.parameters if self.acts else ():
                setattr(parameter, what, getattr(parameter, what).flatten().clone().view(parameter.shape))

    def run(acts):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten()).to(memory_format=torch.channels_last)
        learning = {"optimizer": optimizer, "lr": 1e-3}
        return fit(tiny_model(Finetune(), learning, backbone=network, update=Flat(acts)), tiny_stream(npz))

    torch.testing.assert_close(run(True).state_dict(), run(False).state_dict(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("factor", [None, 3])
def test_a_look_leaves_batch_norms_statistics_alone(npz, factor):
    class Look(Update):
        @torch.no_grad()
        def gradient(self, step):
            step.outputs(step.batch, factor and [factor * each for each in step.parameters])

    plain, looked = (tiny_model(Concurrent(), backbone=ResNet18(width=2), update=x) for x in (None, Look()))
    assert same_weights(*(fit(model, tiny_stream(npz), max_steps=3) for model in (plain, looked)))


@pytest.mark.parametrize("learning", [{"backbone_lr": 0.5}, {"optimizer": "Adam", "weight_decay": 0.1}])
def test_a_virtual_step_ends_where_the_real_one_does(npz, learning):
    foreseen, real = [], []

    class Foresee(Update):
        def gradient(self, step):
            foreseen.append(step.stepped([each.grad for each in step.parameters]))

        def after_step(self, step):
            real.append([each.clone() for each in step.parameters])

    model = tiny_model(Concurrent(), learning, update=Foresee(), outputs="all")
    fit(model, tiny_stream(npz, scenario="class"), gradient_clip_val=0.1)
    torch.testing.assert_close(foreseen, real)


def test_mir_leaves_a_layer_that_is_used_twice_its_own_weights(npz):
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(192, 6), *[nn.Linear(6, 6), nn.Tanh()] * 2)
    model, held = tiny_model(Concurrent(), backbone=backbone, retrieval=replay.MIR(2, candidates=8)), []
    note = on("on_train_batch_end", lambda module, *_: held.append(module.network.backbone[2].weight))
    fit(model, tiny_stream(npz, scenario="class"), note)
    assert all(weight is held[0] for weight in held)


def test_mir_picks_by_interference_whatever_the_dropout(npz):
    checked = []

    class ByHand(replay.MIR):
        def pick(self, step):
            state = step.generator.get_state()
            candidates, network = step.draw_replayable(self.candidates), copy.deepcopy(step.network).eval()
            before = cross_entropy(network(candidates.x, 0), candidates.y, reduction="none")
            cross_entropy(network(step.batch.x, 0), step.batch.y).backward()
            torch.optim.SGD(network.parameters(), step.lr).step()
            rise = cross_entropy(network(candidates.x, 0), candidates.y, reduction="none") - before
            step.generator.set_state(state)
            picked = super().pick(step)
            checked.append(torch.equal(picked.x, candidates.x[rise.topk(2).indices]))
            return picked

    learning = {"momentum": 0, "weight_decay": 0}
    model = tiny_model(Concurrent(), learning, backbone=MLP([16], 0.5), retrieval=ByHand(2, candidates=8))
    zero = on("on_train_batch_end", lambda module, *_: module.zero_grad())
    fit(model, tiny_stream(npz, scenario="class"), zero)
    assert checked == [True] * 12


def test_updates_are_not_given_a_step_that_the_loss_scaler_skips(npz):
    calls = []

    class Watch(Update):
        def gradient(self, step):
            calls.append(all(each.grad.isfinite().all() for each in step.parameters))

        def after_step(self, step):
            calls.append("after")

    plugin = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=2.0**20))
    model = fit(tiny_model(Finetune(), backbone=MLP([8]), update=Watch()), tiny_stream(npz), plugins=[plugin])
    assert 0 < len(calls) < 2 * model.global_step and calls == [True, "after"] * (len(calls) // 2)


def test_er_ace_leaves_unseen_classes_open_to_new_rows(npz):
    gaps = []

    class ByHand(replay.ERACE):
        def loss(self, batch):
            if batch.task:  # A task's number is its one class's output.
                new = cross_entropy(batch.logits[~batch.replayed, batch.task :], batch.y[~batch.replayed] * 0)
                old = cross_entropy(batch.logits[batch.replayed], batch.y[batch.replayed])
                gaps.append((super().loss(batch) - (new + old) / 2).item())
            return super().loss(batch)

    stream, settings = tiny_stream(npz, num_tasks=6, scenario="class"), {"learning": {"mixing": "share"}}
    model = fit(tiny_model(Concurrent(), objective=ByHand(), outputs="all", **settings), stream)
    assert gaps == pytest.approx([0] * 30, abs=1e-6) and any("last task" in note for note in model.notes())
    with pytest.raises(UsageError, match=r"model\.outputs"):
        fit(tiny_model(Concurrent(), objective=replay.ERACE(), **settings), stream)


@pytest.mark.parametrize("bias", ["none", "frozen"])
def test_an_idle_head_stays_as_it_is_without_a_trained_bias(npz, bias):
    class Unbiased(Classifier):
        def build_network(self, *args):
            network = super().build_network(*args)
            network.heads.bias = None if bias == "none" else network.heads.bias.requires_grad_(False)
            return network

    rows = []
    note = on("on_validation_end", lambda module: rows.append(module.network.heads.weight.detach().clone()))
    model = Unbiased(Finetune(), backbone=TinyNet(), learning=Recipe(epochs=1, weight_decay=0.1), seed=0)
    fit(model, tiny_stream(npz), note)
    assert (rows[1] != rows[2]).any(1).tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize("hook", ["before_task", "after_step"])
def test_a_resume_keeps_what_a_part_has_frozen(npz, hook):
    def freeze(self, given):
        if given.task:
            given.network.backbone[0].requires_grad_(False)

    def run(*callbacks, **flags):
        update = type("Freeze", (Update,), {hook: freeze})()
        model = tiny_model(Concurrent(), {"keep_optimizer_state": True}, update=update)
        return fit(model, tiny_stream(npz), *callbacks, **flags)

    run(RunFolder("run"), max_steps=9)
    assert same_weights(run(ckpt_path="run/last.ckpt"), run())


def test_a_resume_in_float64_is_exact(npz):
    def run(*callbacks, **flags):
        return fit(tiny_model(), tiny_stream(npz), *callbacks, precision="64-true", **flags)

    run(RunFolder("run"), max_steps=9)
    assert same_weights(run(ckpt_path="run/last.ckpt"), run())


def test_a_rare_class_that_is_never_predicted_is_named():
    y = np.array(["ok"] * 190 + ["fraud"] * 10)
    np.savez("rare.npz", x=np.ones((200, 4)) + np.arange(200)[:, None] % 2, y=y)
    fit(tiny_model(backbone=MLP([4])), TaskStream("rare.npz", num_tasks=1, seed=0), RunFolder("run"))
    assert results("run")["acc"] == 0.95 and results("run")["never_predicted"] == ["fraud"]
    assert any("fraud" in note and "never predicted" in note for note in results("run")["notes"])
