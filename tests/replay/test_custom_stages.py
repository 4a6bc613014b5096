"""Stages with settings of their own, and strategies that choose a stage by what they measure."""

import pytest
import torch
from support import TinyNet, fit, on, results, tiny_model, tiny_stream
from torch.nn.functional import cross_entropy

from cl_replay import BalancedReview, Concurrent, CustomStage, Plan, ReplayLoop, ReviewForgotten, Strategy
from cl_replay.errors import UsageError
from cl_replay.linear import expected_errors
from cl_replay.replay import Confidence, Objective, TaskBalanced, Update
from cl_replay.training import RunFolder
from cl_replay.training.callbacks.progress import StreamProgress


class Planned(Strategy):
    """Each stage trains all tasks so far, with these settings."""

    def __init__(self, *stages, objectives=()):
        self.stages, self.own = stages, list(objectives)

    def plan(self, context):
        return Plan([CustomStage([context.task, *context.old], **settings) for settings in self.stages])

    def objectives(self):
        return self.own


def rates_of(model, npz):
    rates = []
    fit(
        model,
        tiny_stream(npz, num_tasks=1),
        on("on_train_batch_start", lambda m, *_: rates.append(m.stage_optimizer.lr)),
    )
    return rates


def test_a_stage_has_its_own_rate_length_and_batches(npz):
    own = {"recipe": {"epochs": 3, "lr": 0.5, "batch_size": 120, "decay_at": [2]}}
    rates = rates_of(tiny_model(Planned(own, {}), {"batch_size": 60}), npz)
    assert rates == pytest.approx([0.5, 0.5, 0.05, 0.05, 0.05, 0.005, 0.005])


@pytest.mark.parametrize(
    "recipe", [{"decay_at": (1, 3)}, {"scheduler": "OneCycleLR", "scheduler_interval": "step", "optimizer": "Adam"}]
)
def test_spans_together_are_the_undivided_stage(npz, recipe):
    def run(strategy):
        model = tiny_model(strategy, recipe | {"epochs": 5, "batch_size": 200}, backbone=TinyNet(batch_norm=False))
        return fit(model, tiny_stream(npz), precision="64-true")

    whole, parts = run(Concurrent()), run(Planned(*({"span": (n / 3, (n + 1) / 3)} for n in range(3))))
    assert parts.history.samples_trained == whole.history.samples_trained
    torch.testing.assert_close(parts.state_dict(), whole.state_dict())


class Doubled(Objective):
    def before_task(self, view):
        view.state["factor"] = torch.tensor(2.0)

    def loss(self, batch):
        return batch.step.state["factor"] * cross_entropy(batch.logits, batch.y)


def test_a_stages_objective_replaces_the_runs_and_is_recorded(npz):
    def run(strategy, lr, *callbacks):
        return fit(tiny_model(strategy, {"lr": lr, "weight_decay": 0}), tiny_stream(npz), *callbacks)

    own = Planned({"objective": Doubled(), "recipe": {"lr": 0.01}}, {"reason": "plain"}, objectives=[Doubled()])
    torch.testing.assert_close(
        run(own, 0.02, RunFolder("run")).state_dict(), run(Planned({}, {}), 0.02).state_dict()
    )
    first, second = results("run")["plans"][1]["stage_settings"]
    assert first["objective"]["class_path"].endswith("Doubled") and second == {"reason": "plain"}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"recipe": {"epoch": 1}}, "epoch"),
        ({"recipe": {"epochs": 0}}, "epochs"),
        ({"span": (0.5, 0.5)}, "span"),
        ({"span": (0.6, 0.9)}, "too few"),
        ({"objective": Doubled()}, "objectives"),
    ],
)
def test_bad_settings_of_a_stage_are_refused(npz, settings, cause):
    with pytest.raises(UsageError, match=cause):
        fit(tiny_model(Planned(settings)), tiny_stream(npz))


@pytest.mark.parametrize("strategy", [Planned({"span": (0, 0.5)}), BalancedReview(ReviewForgotten())])
def test_engines_that_have_no_recipes_refuse_them(strategy):
    with pytest.raises(UsageError, match="Classifier"):
        list(ReplayLoop(strategy, TaskBalanced(4)).stages("abc"))
    with pytest.raises(UsageError, match="Classifier"):
        expected_errors(strategy, TaskBalanced(24))


def test_exactly_the_tasks_whose_confidence_fell_are_reviewed_and_learning_is_no_longer(npz):
    strategy = BalancedReview(ReviewForgotten(checks=2, drop=0.001))
    model = fit(
        tiny_model(strategy, {"epochs": 4, "lr": 0.3}), tiny_stream(npz, scenario="class"), RunFolder("run")
    )
    reviews = 0
    for task, plan in list(enumerate(results("run")["plans"]))[1:]:
        expected, before = [], plan["scores"]["Confidence"]
        for _ in range(2):
            expected.append([task, *range(task)])
            now = plan["scores"][f"Confidence after stage {len(expected)}"]
            if fallen := [int(old) for old in now if now[old] < before[old] - 0.001]:
                expected.append(fallen)
                reviews += len(fallen)
        assert plan["stages"] == expected and len(plan["memory_stages"]) == 1
    assert reviews and model.history.samples_trained == 4 * (40 + 48 + 56) + 2 * 8 * (reviews + 2 + 3)


def test_confidence_is_taken_on_the_held_out_rows_if_there_are_any(npz):
    expected = {}

    class HoldOut(Update):
        def hold_out(self, view):
            return torch.arange(view.size) < 3 if view.task else None

        def before_task(self, view):
            if view.task:
                chances = view.only("held_out").collect(lambda x: x.logits.softmax(1).gather(1, x.y[:, None]))
                expected[view.task] = chances.mean().item()

    model = fit(tiny_model(ReviewForgotten(checks=2), update=HoldOut()), tiny_stream(npz))
    assert {task: model.learner.plans[task].scores["Confidence"][0] for task in (1, 2)} == pytest.approx(expected)


def test_a_stage_that_is_chosen_late_is_printed_with_its_reason(npz, capsys):
    class Once(Concurrent):
        def next_stage(self, context, plan):
            return CustomStage([0], reason="it is old") if context.task == 1 == len(plan.stages) else None

    fit(tiny_model(Once()), tiny_stream(npz), StreamProgress(), enable_progress_bar=True)
    out = capsys.readouterr().out
    assert out.count("Task 1: [new + 0] [0]") == out.count("Stage 2: it is old") == 1


@pytest.mark.parametrize(("stage", "cause"), [([], "no samples"), ([7], "only tasks"), ("all", "list")])
def test_a_bad_next_stage_is_refused(npz, stage, cause):
    class Bad(Concurrent):
        def next_stage(self, context, plan):
            context.scores(Confidence())
            return stage

    with pytest.raises(UsageError, match=f"Bad.next_stage.*{cause}"):
        fit(tiny_model(Bad()), tiny_stream(npz))
