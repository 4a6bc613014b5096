"""One strategy means the same in all five engines."""

import copy

import numpy as np
import pytest
import torch
from support import fit, on, same_weights, tiny_model, tiny_stream, weights
from support_avalanche import Steps, learner, tiny_benchmark
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from cl_replay import BalancedReview, Concurrent, GDumb, Hybrid, Plan, ReplayLoop, Sequential, Strategy
from cl_replay.data import RegressionStream
from cl_replay.errors import UsageError
from cl_replay.integrations import StrategyPlugin
from cl_replay.linear import Orthonormal, Problem, expected_errors, simulate
from cl_replay.replay import Everything, GivenDissimilar, Herding, PerClass, ReviewRecipe, TaskBalanced
from cl_replay.replay.learner import Learner, TaskHooks
from cl_replay.replay.similarity import Probe
from cl_replay.training import Regressor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers specified")


def loop_tasks(count=3):
    return [TensorDataset(torch.randn(20, 3), torch.arange(20) % 2 + 2 * task) for task in range(count)]


def in_classifier(strategy, buffer, npz):
    return fit(tiny_model(strategy, buffer=buffer), tiny_stream(npz)).learner.plans


def in_theory(strategy, buffer, npz):
    return expected_errors(strategy, buffer, Problem(tasks=3)).plans


def in_plugin(strategy, buffer, npz):
    plugin = StrategyPlugin(strategy, buffer, ReviewRecipe(epochs=1))
    learner(plugin).train(tiny_benchmark().train_stream)
    return plugin.plans


def in_loop(strategy, buffer, npz):
    loop = ReplayLoop(strategy, buffer)
    for data in loop_tasks():
        list(loop.stages(data))
    return loop.plans


class Curious(Strategy):
    def plan(self, context):
        context.scores(GivenDissimilar([0]))
        context.scores(GivenDissimilar([1]))
        return Plan([[context.task, *context.old]], str([plan.scores for plan in context.plans]))

    def buffer_for(self, configured):
        return Everything()


@pytest.mark.parametrize("engine", [in_classifier, in_theory, in_plugin, in_loop])
def test_earlier_scores_two_measures_of_one_class_and_the_strategys_buffer(engine, npz):
    *_, last = engine(Curious(), TaskBalanced(2), npz)
    first, second = "GivenDissimilar(tasks=[0])", "GivenDissimilar(tasks=[1])"
    assert last.scores == {first: {0: -1, 1: 1}, second: {0: 1, 1: -1}}
    assert last.reason == str([{}, {first: {0: -1.0}, second: {0: 1.0}}])
    assert len(set(last.sizes)) == 1


@pytest.mark.parametrize("engine", [in_classifier, in_theory, in_plugin, in_loop])
def test_a_balanced_review_follows_any_strategy(engine, npz):
    plans = engine(BalancedReview(Sequential()), TaskBalanced(12), npz)
    assert [plan.stages for plan in plans] == [[[0]], [[1], [0]], [[2], [0], [1]]]
    assert [plan.memory_stages for plan in plans] == [[], [[1, 0]], [[2, 0, 1]]]
    assert [plan.memory_sizes for plan in plans] == [[], [6, 6], [4, 4, 4]]


def test_the_classifier_reviews_exactly_the_kept_samples(npz):
    stream, reviewed = tiny_stream(npz, scenario="class"), []

    def note(module, batch, _):
        if module.cursor.task == 2 and module.stage_kind == "review" and module.cursor.epoch == 0:
            assert batch.replayed.all()
            reviewed.extend(batch.x.tolist())

    model = fit(tiny_model(BalancedReview()), stream, on("on_train_batch_start", note))
    rows = torch.cat([stream.store.starts[task] + kept for task, kept in enumerate(model.memory.kept)])
    assert sorted(reviewed) == sorted(stream.train.x[rows].tolist())
    assert model.history.samples_trained == 2 * (40 + 48 + 56) + 2 * (16 + 24)


def test_gdumb_starts_each_task_from_the_initial_weights_in_the_classifier(npz):
    starts = []

    def note(module):
        if module.cursor.epoch == 0:
            starts.append(weights(module))

    model = fit(tiny_model(GDumb()), tiny_stream(npz), on("on_train_epoch_start", note))
    assert len(starts) == 3 and all(same_weights(starts[0], start) for start in starts)
    assert not same_weights(starts[0], model)
    assert model.history.samples_trained == 2 * (8 + 16 + 24)


def test_gdumb_in_the_plugin():
    starts = []

    class Starts(Steps):
        def before_training_exp(self, host, **kwargs):
            starts.append(weights(host.model.body))

    learner(StrategyPlugin(GDumb(), PerClass(2)), steps := Starts()).train(tiny_benchmark().train_stream)
    assert all(same_weights(starts[0], start) for start in starts)
    assert sorted(task for step in steps.seen[-2:] for task in step["tasks"]) == [0] * 4 + [1] * 4 + [2] * 4


def test_gdumb_and_herding_in_a_plain_loop():
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 6))
    initial = copy.deepcopy(model)
    loop = ReplayLoop(GDumb(), Herding(12), model, lambda batch: cross_entropy(model(batch[0]), batch[1]))
    for count, data in zip((6, 3, 2), loop_tasks(), strict=True):
        for stage in loop.stages(data):
            assert same_weights(model, initial) and not stage.is_review
            assert set(torch.tensor([y for _, y in stage]).bincount().tolist()) == {count}
            model[0].weight.data += 1


def test_gdumb_in_theory_is_one_fit_of_the_memory_from_zero():
    # 8 samples of each of 3 orthonormal tasks in 100 dimensions: norm, task gap and interference.
    by_hand = (1 - 24 / 100) + 2 * 8 * 2 / 100 + 3 * 8 * 8 * 2 / (100 * 75)
    problem = Problem(tasks=3, dim=100, truths=Orthonormal(), noise=0)
    assert expected_errors(GDumb(), TaskBalanced(24), problem).generalization == pytest.approx(by_hand)


@pytest.mark.parametrize(
    ("strategy", "stored"), [(GDumb(), False), (GDumb(), True), (BalancedReview(Sequential()), False)]
)
def test_the_simulator_agrees_with_the_theory(strategy, stored):
    setting = strategy, TaskBalanced(24), Problem(tasks=3, dim=80, noise=0.3, stored=stored)
    theory, run = expected_errors(*setting), simulate(*setting, trials=600)
    assert run.forgetting == pytest.approx(theory.forgetting, abs=4 * run.forgetting_se)
    assert run.generalization == pytest.approx(theory.generalization, abs=4 * run.generalization_se)


@pytest.mark.parametrize("strategy", [BalancedReview(), GDumb()])
def test_the_regressor_agrees_with_the_theory(strategy):
    def run(seed):
        stream = RegressionStream(num_tasks=3, dim=600, samples=80, seed=seed)
        return fit(Regressor(strategy, TaskBalanced(120), seed=seed), stream).metrics()["generalization"]

    runs, problem = [run(seed) for seed in range(20)], Problem(tasks=3, dim=600, samples=80)
    own, other = (expected_errors(x, TaskBalanced(120), problem).generalization for x in (strategy, Concurrent()))
    assert abs(np.mean(runs) - own) < 3 * np.std(runs) / 20**0.5 < abs(other - own)


def test_a_buffer_that_measures_a_network_is_refused_where_there_is_none():
    with pytest.raises(UsageError, match="Herding measures a network: linear tasks have none"):
        expected_errors(Concurrent(), Herding())
    with pytest.raises(UsageError, match="Herding measures a network: pass model="):
        ReplayLoop(Concurrent(), Herding())


@pytest.mark.parametrize("engine", [in_classifier, in_theory, in_plugin, in_loop])
@pytest.mark.parametrize(("reviews", "stages"), [("first", [[0], [2, 1]]), ("never", [[2, 1]])])
def test_a_hybrid_need_not_end_on_the_outlier(engine, reviews, stages, npz):
    assert engine(Hybrid(GivenDissimilar([0]), reviews=reviews), TaskBalanced(8), npz)[2].stages == stages


def test_the_sequence_of_a_task_is_the_same_when_it_is_started_again_at_each_stage():
    class Afresh(Strategy):
        from_scratch = True

        def plan(self, context):
            return Plan([[0], [0]], memory_stages=[[0], [0]])

    def start():
        own, events = Learner(Afresh(), TaskBalanced(2), seed=0), []
        hooks = TaskHooks(
            plan=lambda: (own.plan(4, Probe()), events.append("plan")),
            restart=lambda: events.append("restart"),
            store=lambda: (own.store(torch.zeros(4), Probe()), events.append("store")),
            end=lambda: events.append("end"),
        )
        return own, hooks, events

    own, hooks, whole = start()
    for number, _ in own.stages(hooks):
        whole.append(number)
    own, hooks, stepwise = start()
    for done in (None, 1, 2, 3):
        stepwise.append(next(own.stages(hooks, done))[0])
    assert next(own.stages(hooks, 4), None) is None
    assert whole == stepwise == ["plan", "restart", 0, 1, "store", 2, 3, "end"]
