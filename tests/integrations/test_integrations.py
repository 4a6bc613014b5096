import copy
import io
import sys

import pytest
import torch
from lightning.pytorch import LightningModule
from support import fit, same_weights, tiny_stream
from support_avalanche import Steps, avalanche, host_of, learner, nc, plugins, tiny_benchmark
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import IterableDataset, TensorDataset

from cl_replay import Concurrent, Finetune, Hybrid, Joint, Plan, ReplayLoop, Sequential, Strategy
from cl_replay.errors import UsageError
from cl_replay.integrations import StrategyPlugin
from cl_replay.replay import (
    FeatureDistance,
    GradientCosine,
    OnlineReservoir,
    PerClass,
    Recipe,
    ReviewRecipe,
    TaskBalanced,
    Uniform,
)
from cl_replay.training import OwnModel, RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers specified")


def test_reviews_have_their_own_recipe_beside_ewc_and_a_scheduler():
    def scheduler(optimizer):
        halving = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        return [
            plugins.LRSchedulerPlugin(halving, reset_scheduler=False, reset_lr=False, step_granularity="iteration")
        ]

    plugin = StrategyPlugin(Sequential(), PerClass(2), ReviewRecipe(epochs=2, decay_at=(1,)))
    host = learner(plugin, ewc := plugins.EWCPlugin(10.0), steps := Steps(), make=scheduler)
    host.train(tiny_benchmark().train_stream)

    learning = [step for step in steps.seen if step["updating"]]
    reviews = [step for step in steps.seen if not step["updating"]]
    assert [step["lr"] for step in learning] == pytest.approx([0.1 / 2**step for step in range(18)])
    assert [step["lr"] for step in reviews] == pytest.approx([1e-3, 1e-4] * 3)
    assert [step["tasks"] for step in reviews] == [[0] * 4] * 4 + [[1] * 4] * 2
    assert reviews[-1]["penalty"] > 0
    assert torch.equal(ewc.saved_params[2]["body.0.weight"].data, host.model.body[0].weight)
    assert host.eval(tiny_benchmark().test_stream)


@pytest.mark.parametrize(("keeps", "steps"), [(False, 1), (True, 3)])
def test_reviews_can_keep_their_optimizers_state_while_the_head_grows(keeps, steps):
    class LastState(avalanche.core.SupervisedPlugin):
        def after_update(self, host, **kwargs):
            self.state = host.optimizer.state[host.model.classifier.weight]

    review = ReviewRecipe(epochs=1, optimizer="Adam", keep_optimizer_state=keeps)
    model = avalanche.models.IncrementalClassifier(8, masking=False)
    host_of(model, [StrategyPlugin(Sequential(), PerClass(2), review), last := LastState()]).train(
        nc(class_ids_from_zero_from_first_exp=True).train_stream
    )
    assert (last.state["step"], len(last.state["exp_avg"])) == (steps, 6)


def test_concurrent_replay_trains_each_sample_once_an_epoch():
    steps = Steps()
    learner(StrategyPlugin(Concurrent(), TaskBalanced(6)), steps).train(tiny_benchmark().train_stream)
    last_epoch = steps.seen[-4:]
    assert sorted(task for step in last_epoch for task in step["tasks"]) == [0] * 3 + [1] * 3 + [2] * 20
    assert len({sample for step in last_epoch for sample in step["ids"]}) == 26


def test_stages_run_in_the_plans_order():
    class Sandwich(Strategy):
        def plan(self, context):
            return Plan([context.old, [context.task], context.old, [context.task]])

    steps = Steps()
    learner(StrategyPlugin(Sandwich(), review=ReviewRecipe(epochs=1)), steps).train(tiny_benchmark(2).train_stream)
    assert [step["tasks"][0] for step in steps.seen] == [0] * 12 + ([0] + [1] * 6) * 2


@pytest.mark.parametrize("similarity", [GradientCosine(), FeatureDistance()])
def test_measuring_similarity_leaves_avalanches_training_alone(similarity):
    hosts = []
    for strategy in (Concurrent(), Hybrid(similarity, max_reviews=0)):
        torch.manual_seed(0)
        hosts.append(learner(plugin := StrategyPlugin(strategy)))
        hosts[-1].train(tiny_benchmark().train_stream)
    assert same_weights(hosts[0].model, hosts[1].model)
    assert list(plugin.plans[2].scores[type(similarity).__name__]) == [0, 1]


def test_the_order_of_the_plugins_makes_no_difference():
    class OwnSaver(avalanche.core.SupervisedPlugin):
        def after_training_exp(self, host, **kwargs):
            self.saved = copy.deepcopy(host.model)

    models = []
    for step in (1, -1):
        torch.manual_seed(0)
        ours, ewc, own = StrategyPlugin(Sequential(), review=ReviewRecipe(1)), plugins.EWCPlugin(10.0), OwnSaver()
        host = learner(*[ours, ewc, own][::step])
        host.train(tiny_benchmark().train_stream)
        assert torch.equal(ewc.saved_params[2]["body.0.weight"].data, host.model.body[0].weight)
        assert same_weights(own.saved, host.model)
        models.append(host.model)
    assert same_weights(*models)


def sentences(task):
    return [{"text": f"task {task} sentence {i}", "topic": "ab"[i % 2]} for i in range(10)]


def test_the_loop_takes_any_sample_type_and_resumes_inside_a_task():
    def new():
        return ReplayLoop(Sequential(), PerClass(2), label=lambda sample: sample["topic"], with_task=True)

    def contents(loop, tasks):
        return [(stage.is_review, list(stage)) for task in tasks for stage in loop.stages(sentences(task))]

    whole, first = contents(new(), range(4)), new()
    assert [(review, len(samples)) for review, samples in whole[:3]] == [(False, 10), (False, 10), (True, 4)]
    assert sorted((sample["topic"], task) for sample, task in whole[2][1]) == [("a", 0)] * 2 + [("b", 0)] * 2

    contents(first, range(2))
    stages = first.stages(sentences(2))
    next(stages), next(stages)
    torch.save(first.state_dict(stage_done=False), saved := io.BytesIO())
    torch.manual_seed(5)
    second = new()
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert contents(second, range(second.task, 4)) == whole[4:]


def test_the_loop_keeps_small_copies_and_augments_them_afresh():
    data = TensorDataset(torch.zeros(1000, 100), torch.arange(1000) % 2)
    loop = ReplayLoop(Sequential(), PerClass(1), transform=lambda sample: sample[0] + torch.rand(()))
    list(loop.stages(data))
    data.tensors[0].fill_(7)
    review = list(loop.stages(data))[1]
    assert review[0].max() < 1
    assert not torch.equal(review[0], review[0])
    torch.save(loop.state_dict(), saved := io.BytesIO())
    assert len(saved.getvalue()) < 20_000


def test_the_loops_gradient_cosine_leaves_out_the_head():
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
    tasks = [TensorDataset(torch.randn(size, 3), torch.randint(2, (size,))) for size in (70, 100)]

    def loss(batch):
        return cross_entropy(model(batch[0]), batch[1])

    loop = ReplayLoop(Hybrid(GradientCosine()), PerClass(70), model, loss)
    for data in tasks:
        list(loop.stages(data))
    gradients = [
        torch.cat([g.flatten() for g in torch.autograd.grad(loss(d.tensors), model[0].parameters())]) for d in tasks
    ]
    assert loop.plans[1].scores["GradientCosine"][0] == pytest.approx(
        float(torch.cosine_similarity(*gradients, 0)), abs=1e-5
    )


@pytest.mark.parametrize(
    ("loop", "message"),
    [
        (ReplayLoop(Hybrid(), TaskBalanced(4)), "pass model= and loss="),
        (ReplayLoop(Concurrent()), "pass label="),
        (ReplayLoop(Joint(), TaskBalanced(4)), "must know the last task"),
    ],
)
def test_the_loop_names_what_it_lacks(loop, message):
    with pytest.raises(UsageError, match=message):
        for task in range(2):
            list(loop.stages(sentences(task)))


class Mine(LightningModule):
    def __init__(self, outputs=6):
        super().__init__()
        self.conv, self.out = nn.Conv2d(3, 2, 3), nn.Linear(72, outputs)

    def forward(self, x):
        return self.out(self.conv(x).view(len(x), -1))


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_a_users_lightning_module_and_loss(npz, scenario):
    widths, mine = set(), Mine()
    before = copy.deepcopy(mine)

    def loss(logits, y):
        widths.add(logits.shape[1])
        return cross_entropy(logits, y, label_smoothing=0.1)

    module = OwnModel(mine, loss, replay=Hybrid(max_reviews=0), learning=Recipe(epochs=3, batch_size=16, lr=0.02))
    fit(module, stream := tiny_stream(npz, scenario=scenario, augment=False), RunFolder("run"))
    assert widths == ({2} if scenario == "task" else {2, 4, 6})
    assert module.metrics()["acc"] > 0.7
    assert not same_weights(mine, before)
    loaded = OwnModel.load_from_checkpoint("run/last.ckpt", model=Mine(), loss=loss)
    assert torch.equal(loaded(stream.test[1].x, 1), module(stream.test[1].x, 1))


def test_a_model_with_the_wrong_outputs_is_refused(npz):
    with pytest.raises(UsageError, match="has 10 outputs, but this stream needs 6"):
        fit(OwnModel(Mine(10)), tiny_stream(npz))


def plugin_on(samples, plugin, host=avalanche.training.Naive, **options):
    data = avalanche.benchmarks.utils.AvalancheDataset([samples], **options)
    stream = avalanche.benchmarks.benchmark_from_datasets(train=[data, data]).train_stream
    model = nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)

    def criterion(output, y):
        return (output.flatten() - y).square().mean()

    options = {"train_mb_size": 100, "evaluator": None, "plugins": [plugin]}
    host(model=model, optimizer=optimizer, criterion=criterion, **options).train(stream)


def test_the_default_buffer_refuses_to_keep_all_of_a_count_regression():
    samples = [(torch.zeros(3), count) for count in torch.randint(40, (200,)).tolist()]
    with pytest.raises(UsageError, match="200 of this task's 200"):
        next(ReplayLoop(Concurrent()).stages(samples))
    few_shots = [(torch.zeros(3), row % 40) for row in range(200)]
    for loop, data in ((ReplayLoop(Concurrent(), PerClass()), samples), (ReplayLoop(Concurrent()), few_shots)):
        assert [len(stage) for stage in loop.stages(data)] == [200] == loop.memory.sizes


class Endless(IterableDataset):
    def __iter__(self):
        return iter([(torch.zeros(3), 0, 0)] * 4)


class Counted(Endless):
    def __len__(self):
        return 4


def test_an_iterable_dataset_is_refused():
    for data in (Endless(), Counted()):
        with pytest.raises(UsageError, match="read it into a list"):
            next(ReplayLoop(Concurrent()).stages(data))


def test_the_plugin_with_dict_samples():
    class OnDicts(avalanche.training.Naive):
        def _unpack_minibatch(self):
            self.mbatch = [self.mbatch["x"], self.mbatch["y"], self.mbatch["y"]]

    samples = [{"x": torch.zeros(3), "y": row % 2} for row in range(8)]
    with pytest.raises(UsageError, match="use TaskBalanced"):
        plugin_on(samples, StrategyPlugin(Concurrent()), OnDicts)
    plugin = StrategyPlugin(Sequential(), TaskBalanced(4), ReviewRecipe(epochs=1, batch_norm="update"))
    plugin_on(samples, plugin, OnDicts)
    assert plugin.memory.sizes == [2, 2]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("engine", [ReplayLoop, StrategyPlugin])
def test_a_seed_that_hugging_face_may_have_reset_is_remarked(engine, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers.trainer", sys)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    engine(Concurrent())
    torch.manual_seed(42)
    assert engine(Concurrent(), seed=1).memory.seed == 1
    with pytest.warns(UserWarning, match="global seed, 42"):
        engine(Concurrent())


def test_arguments_without_effect_are_remarked():
    with pytest.warns(UserWarning, match="label= has no effect"):
        ReplayLoop(Concurrent(), TaskBalanced(4), label=len)
    with pytest.warns(UserWarning, match="retrieval= has no effect"):
        ReplayLoop(Finetune(), OnlineReservoir(4), retrieval=Uniform())
    with pytest.raises(UsageError, match="memory_share has no effect"):
        StrategyPlugin(Concurrent(), memory_share=0.2)
