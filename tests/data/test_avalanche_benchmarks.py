"""However a benchmark was built, Avalanche's own evaluator gives our matrix, or we refuse it in one line."""

import copy

import pytest
import torch
from support import fit, on
from support_avalanche import B, Batches, avalanche, blobs, host_of, nc
from torch import nn

from cl_replay import Concurrent, Hybrid, Sequential
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.integrations import StrategyPlugin
from cl_replay.models import MLP
from cl_replay.replay import PerClass, Recipe, ReviewRecipe, TaskBalanced
from cl_replay.training import Classifier, OwnModel

pytestmark = pytest.mark.filterwarnings("ignore")
generators = B.scenarios.deprecated.generators
PAIRS = [[4, 1], [0, 5], [3, 2]]
LEARNING = Recipe(epochs=1, batch_size=16)


def tensors(task_labels, groups=PAIRS, labels=None, **options):
    train, test = (
        [blobs(group, seed + 2 * n, labels).tensors for n, group in enumerate(groups)] for seed in (0, 1)
    )
    if options:
        test = [blobs(range(6), 1).tensors]
    return generators.tensors_benchmark(train, test, task_labels=task_labels, **options)


def modern(data):
    wrapped = B.utils.AvalancheDataset([data])
    return wrapped.update_data_attribute("targets", B.utils.DataAttribute(data.targets, "targets"))


def from_datasets():
    train, test = ([modern(blobs(pair, seed)) for pair in PAIRS] for seed in (0, 1))
    return B.benchmark_from_datasets(train=train, test=test)


def class_incremental():
    splits = {"train": modern(blobs(range(6), 0)), "test": modern(blobs(range(6), 1))}
    return B.scenarios.supervised.class_incremental_benchmark(splits, num_experiences=3, seed=0)


def multi(**options):
    train, test = ([blobs(pair, seed, [0, 1]) for pair in PAIRS] for seed in (0, 1))
    return B.nc_benchmark(train, test, 3, one_dataset_per_exp=True, seed=0, **options)


BENCHMARKS = {
    "classes": nc,
    "classes from zero": lambda: nc(class_ids_from_zero_from_first_exp=True),
    "task labels": lambda: nc(True),
    "task labels, each from zero": lambda: nc(True, class_ids_from_zero_in_each_exp=True),
    "unequal": lambda: nc(per_exp_classes={0: 4}),
    "fixed order": lambda: nc(fixed_class_order=[5, 3, 1, 0, 2, 4]),
    "eval transform": lambda: nc(train_transform=lambda x: -x, eval_transform=lambda x: x / 2),
    "one data set each": lambda: multi(task_labels=True, class_ids_from_zero_in_each_exp=True),
    "new instances": lambda: B.ni_benchmark(blobs(range(6), 0), blobs(range(6), 1), 2, seed=0),
    "tensors": lambda: tensors([0, 0, 0]),
    "recurring task labels": lambda: tensors([7, 3, 7]),
    "gaps in the labels": lambda: tensors([0, 0], [[8, 2], [9, 5]]),
    "domains": lambda: tensors([0, 0, 0], labels=[1, 0]),
    "overlapping classes": lambda: tensors([0, 0, 0], [[0, 1], [1, 2], [0, 3]]),
    "one test set": lambda: tensors([0, 0, 0], complete_test_set_only=True),
    "from datasets": from_datasets,
    "class incremental": class_incremental,
    "task incremental": lambda: B.scenarios.task_aware.task_incremental_benchmark(class_incremental()),
    "with validation": lambda: B.benchmark_with_validation_stream(from_datasets(), 0.2, shuffle=True, seed=0),
    "data incremental": lambda: generators.data_incremental_benchmark(nc(), 20, shuffle=True),
    "data incremental, task labels": lambda: generators.data_incremental_benchmark(nc(True), 20, shuffle=True),
}


class AsLabels(nn.Module):
    """Our classifier as Avalanche expects a model: output `c` is the label `c`."""

    def __init__(self, module, task):
        super().__init__()
        self.network, self.task, layout = module.network, task, module.layout
        pairs = zip(layout.outputs, layout.classes, strict=True)
        self.labels = {output: label for pair in pairs for output, label in zip(*pair, strict=True)}

    def forward(self, x):
        best = self.network(x, self.task).argmax(1)
        return nn.functional.one_hot(torch.tensor([self.labels[output] for output in best.tolist()]), 10).float()


def their_accuracy(model, benchmark, task):
    tests = list(benchmark.test_stream)
    if len(tests) == len(benchmark.train_stream):
        experience = tests[task]
    else:
        classes = {int(sample[1]) for sample in benchmark.train_stream[task].dataset}
        whole = B.utils.concat_datasets([test.dataset for test in tests])
        rows = [row for row in range(len(whole)) if int(whole[row][1]) in classes]
        experience = B.benchmark_from_datasets(test=[whole.subset(rows)]).test_stream[0]
    [accuracy] = host_of(model).eval([experience]).values()
    return accuracy


# An own model adds only the step from labels to outputs, and the other benchmarks repeat these ways of labelling.
LABELLINGS = ["classes", "task labels", "task labels, each from zero", "gaps in the labels", "domains"]
CASES = [(name, False) for name in BENCHMARKS]
CASES += [pytest.param(name, True, marks=() if name in LABELLINGS else pytest.mark.slow) for name in BENCHMARKS]


@pytest.mark.parametrize(("name", "own"), CASES)
def test_avalanches_evaluator_gives_our_matrix(name, own):
    benchmark, theirs = BENCHMARKS[name](), []
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))

    def measure(module):
        if len(theirs) < module.cursor.task:
            models = [copy.deepcopy(model if own else AsLabels(module, task)) for task in range(module.cursor.task)]
            theirs.append([their_accuracy(each, benchmark, task) for task, each in enumerate(models)])

    module = OwnModel(model, learning=LEARNING) if own else Classifier(backbone=MLP([16]), learning=LEARNING)
    fit(module, TaskStream(benchmark=benchmark), on("on_validation_end", measure))
    ours = [x for task, row in enumerate(module.history.matrix) for x in row[: task + 1]]
    assert ours == pytest.approx([x for row in theirs for x in row])
    assert len(theirs) == len(benchmark.train_stream) and any(0 < x < 1 for x in ours)


@pytest.mark.parametrize("name", BENCHMARKS)
def test_our_plugin_trains_on_every_benchmark(name):
    benchmark = BENCHMARKS[name]()
    plugin = StrategyPlugin(Hybrid(threshold=1.0, max_reviews=1), PerClass(2), ReviewRecipe(epochs=1))
    host_of(nn.Linear(8, 10), [plugin]).train(benchmark.train_stream)
    classes = [len({int(sample[1]) for sample in each.dataset}) for each in benchmark.train_stream]
    assert plugin.memory.sizes == [2 * count for count in classes]


def test_experiences_with_one_task_label_share_a_head():
    widths = []
    note = on("on_train_epoch_start", lambda module: widths.append(module(torch.zeros(2, 8), 0).shape[1]))
    model = fit(Classifier(backbone=MLP([8]), learning=LEARNING), TaskStream(benchmark=tensors([7, 3, 7])), note)
    assert widths == [2, 2, 4]
    assert [model(torch.zeros(1, 8), task).shape[1] for task in range(3)] == [4, 2, 4]


def odd(form):
    train, test = ([B.utils.AvalancheDataset([[form(*row) for row in blobs(p, s)]]) for p in PAIRS] for s in (0, 1))
    return B.benchmark_from_datasets(train=train, test=test)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: odd(lambda x, y: (x, y + 0.5)), "one whole number"),
        (lambda: odd(lambda x, y: (x, y - 1)), "of 0 or more"),
        (lambda: odd(lambda x, y: (x, torch.eye(6)[y])), "one whole number"),
        (lambda: odd(lambda x, y: ({"a": x}, y)), "must be one picture or array"),
        (lambda: odd(lambda x, y: ([x, x], y)), "not several"),
        (lambda: odd(lambda x, y: (x[: 1 + (y > 0)], y)), "one shape"),
        (lambda: odd(lambda x, y: (x / 0, y)), "NaN or infinity"),
        (lambda: odd(lambda x, y: (x, y, int(y) % 2)), "one task has one head"),
        (lambda: generators.data_incremental_benchmark(tensors([0, 0, 0], labels=[0, 1]), 20), "which tests which"),
    ],
)
def test_benchmarks_that_could_be_misread_are_refused(make, message):
    with pytest.raises(UsageError, match=message):
        TaskStream(benchmark=make()).setup()


def test_train_returns_the_accuracy_after_the_reviews():
    benchmark = nc()
    host = host_of(nn.Linear(8, 6), [StrategyPlugin(Sequential(), review=ReviewRecipe(lr=0.05))], eval_every=1)
    for experience in benchmark.train_stream:
        returned = dict(host.train(experience, eval_streams=[benchmark.test_stream]))
        assert returned == host.eval(benchmark.test_stream)


def test_early_stopping_in_the_last_epoch_leaves_the_reviews():
    plugin = StrategyPlugin(Sequential(), PerClass(2), ReviewRecipe(epochs=1))
    host = host_of(nn.Linear(8, 6), [plugin, batches := Batches(stop=True)])
    for experience in nc().train_stream:
        host.train(experience)
    assert [len(x) for x in batches.seen] == [16, 16, 8, 16, 16, 8, 4, 16, 16, 8, 4, 4]


@pytest.mark.parametrize("size", [10, 15])
@pytest.mark.parametrize(("buffer", "kept"), [(PerClass(5), 10), (TaskBalanced(12), 4)])
def test_the_pieces_of_an_online_stream_are_one_task(buffer, kept, size):
    plugin = StrategyPlugin(Sequential(), buffer, ReviewRecipe(epochs=1))
    host = host_of(nn.Linear(8, 6), [plugin, batches := Batches()])
    host.train(B.scenarios.online.split_online_stream(nc().train_stream, size))
    assert plugin.memory.sizes == [kept] * 3
    assert sum(map(len, batches.seen)) == 120 + sum(sum(plan.sizes[:-1]) for plan in plugin.plans)


def test_the_loaders_options_apply():
    stream = nc().train_stream
    host = host_of(nn.Linear(8, 6), [StrategyPlugin(Concurrent(), PerClass(1)), batches := Batches()])
    host.train(stream, shuffle=False, drop_last=True)
    assert [len(x) for x in batches.seen] == [16] * 6
    assert torch.equal(batches.seen[0], torch.stack([stream[0].dataset[row][0] for row in range(16)]))


def test_a_host_with_its_own_criterion_or_data():
    class Pair(nn.Linear):
        def forward(self, x):
            return super().forward(x), x

    class Own(avalanche.training.Naive):
        def criterion(self):
            return nn.functional.cross_entropy(self.mb_output[0], self.mb_y)

    for model, kind in ((Pair(8, 6), Own), (nn.Linear(8, 6), avalanche.training.Cumulative)):
        plugin = StrategyPlugin(Hybrid(), PerClass(2), ReviewRecipe(epochs=1))
        host_of(model, [plugin], kind=kind, criterion=nn.CrossEntropyLoss(), evaluator=None).train(
            nc().train_stream
        )
        assert plugin.memory.sizes == [4, 4, 4] and len(plugin.plans[2].scores["GradientCosine"]) == 2
