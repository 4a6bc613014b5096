"""Each built-in part against a hand calculation, or against Avalanche's implementation."""

import copy
import inspect
import re
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TinyNet, fit, on, same_weights, tiny_model, tiny_stream
from support_avalanche import avalanche
from torch import nn
from torch.nn.functional import cross_entropy, normalize

import cl_replay
from cl_replay import BalancedReview, Concurrent, Finetune, GDumb, Joint, replay
from cl_replay.errors import UsageError
from cl_replay.replay import (
    AGEM,
    ERACE,
    ClassBalanced,
    DERPlusPlus,
    Distillation,
    FeatureDistillation,
    Head,
    Herding,
    LiveDistillation,
    NearestMean,
    Outputs,
    PerClass,
    Probe,
    WeightAverage,
)
from cl_replay.replay.buffers import Memory

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers specified")


def store(buffer, tasks, probe=Probe()):
    """The labels of what is kept of each task."""
    memory = Memory(buffer, seed=0)
    for labels in tasks:
        memory.add_task(labels, probe, lambda old: tasks[old][memory.kept[old]])
    return memory, [labels[kept] for labels, kept in zip(tasks, memory.kept, strict=True)]


def test_class_balanced_gives_what_a_small_class_cannot_fill_to_the_others():
    tasks = [torch.tensor([0] * 50 + [1] * 3), torch.tensor([2] * 40 + [3] * 40 + [0] * 50)]
    _, (first, second) = store(ClassBalanced(33), tasks)
    assert (first.bincount().tolist(), second.bincount().tolist()) == ([5, 3], [5, 0, 10, 10])


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=25), min_size=1, max_size=4), st.integers(0, 40))
def test_class_balanced_is_full_and_drops_only_from_the_largest_classes(tasks, capacity):
    tasks = [torch.tensor(labels) for labels in tasks]
    memory, kept = store(ClassBalanced(capacity), tasks)
    seen, counts = (torch.cat(each).bincount(minlength=6) for each in (tasks, kept))
    assert counts.sum() == min(capacity, seen.sum())
    assert all(len(positions.unique()) == len(positions) for positions in memory.kept)
    assert (counts[counts < seen] >= counts.max() - 1).all()


def test_herding_agrees_with_avalanche_and_drops_the_last_picked_first():
    features, labels = torch.randn(40, 5), torch.arange(40) % 2
    probe = SimpleNamespace(features=lambda task: features)
    theirs = avalanche.training.storage_policy.HerdingSelectionStrategy(nn.Sequential(nn.Identity()), "0")
    orders = [
        2 * torch.tensor(theirs.make_sorted_indices_from_features(normalize(features[label::2]))) + label
        for label in (0, 1)
    ]
    for tasks, share in (([labels], 8), ([labels, labels + 2], 4)):
        memory, _ = store(Herding(16), tasks, probe)
        assert memory.kept[0].tolist() == torch.cat([order[:share] for order in orders]).tolist()


@pytest.mark.parametrize("conflicts", [True, False])
def test_agem_agrees_with_avalanche(conflicts):
    model = nn.Linear(3, 4)
    parameters, own = list(model.parameters()), [torch.randn_like(p) for p in model.parameters()]
    reference = [torch.randn_like(g) / 4 + (-g if conflicts else g) for g in own]

    def gradient_after(change):
        for parameter, gradient in zip(parameters, own, strict=True):
            parameter.grad = gradient.clone()
        change()
        return [parameter.grad for parameter in parameters]

    step = SimpleNamespace(
        is_review=False, memory_size=9, draw=int, gradient=lambda _: reference, parameters=parameters
    )
    ours = gradient_after(lambda: AGEM(projects="gradient").gradient(step))
    plugin = avalanche.training.plugins.AGEMPlugin(1, 1)
    plugin.buffers, plugin.reference_gradients = [None], torch.cat([g.flatten() for g in reference])
    host = SimpleNamespace(model=model, device="cpu")
    torch.testing.assert_close(ours, gradient_after(lambda: plugin.after_backward(host)))
    assert torch.equal(ours[0], own[0]) != conflicts


def test_no_agem_step_raises_the_memorys_loss_and_its_draws_are_counted(npz):
    stream, products = tiny_stream(npz, scenario="class"), []

    def note(module, *_):
        if not module.cursor.task:
            return
        rows = torch.cat([stream.store.starts[task] + kept for task, kept in enumerate(module.memory.kept)])
        loss = cross_entropy(module.network(stream.train.x[rows], 0), stream.train.y[rows])
        module.reference = torch.autograd.grad(loss, module.trained_parameters())

    def check(module, *_):
        if module.cursor.task:
            pairs = zip(module.trained_parameters(), module.reference, strict=True)
            products.append(float(sum((parameter.grad * other).sum() for parameter, other in pairs)))

    model = tiny_model(Finetune(), update=AGEM(100), backbone=TinyNet(batch_norm=False))
    fit(model, stream, on("on_train_batch_start", note), on("on_train_batch_end", check))
    assert min(products) == pytest.approx(0, abs=1e-5)
    # Six steps a task, each with the whole memory: of 8 samples, and then of 16.
    assert model.history.samples_trained == 3 * 2 * 40 + 6 * 8 + 6 * 16


def test_nearest_mean_agrees_with_avalanche(npz):
    stream = tiny_stream(npz, scenario="class")
    model = fit(tiny_model(Concurrent(), readout=[NearestMean(), Head()]), stream).eval()
    rows = torch.cat([stream.store.starts[task] + kept for task, kept in enumerate(model.memory.kept)])
    features, y = normalize(model.network.features(stream.train.x[rows])).detach(), stream.train.y[rows]
    theirs = avalanche.models.NCMClassifier(normalize=True)
    theirs.replace_class_means_dict({label: normalize(features[y == label].mean(0), dim=0) for label in range(6)})
    for task, (x, y) in enumerate(stream.test):
        scores = theirs(normalize(model.network.features(x)))
        assert torch.equal(model(x).argsort(1), scores.argsort(1))
        assert model.history.matrix[-1][task] == pytest.approx(float((scores.argmax(1) == y).double().mean()))


def test_the_weight_average_is_evaluated_and_leaves_training_alone(npz):
    stream, history = tiny_stream(npz, scenario="class"), []
    note = on("on_train_batch_end", lambda module, *_: history.append(copy.deepcopy(module.network.state_dict())))
    model = fit(tiny_model(update=WeightAverage(0.9)), stream, note).eval()
    assert same_weights(model, fit(tiny_model(), stream))

    shares = 0.9 ** torch.arange(len(history)).flip(0)
    averaged = copy.deepcopy(model.network)
    for name, value in averaged.state_dict().items():
        if value.is_floating_point():
            value.copy_(sum(share * each[name] for share, each in zip(shares, history, strict=True)) / shares.sum())
    x, y = stream.test[0]
    torch.testing.assert_close(model(x), averaged(x, 0))
    assert model.history.matrix[-1][0] == pytest.approx(float((averaged(x, 0).argmax(1) == y).double().mean()))


def test_feature_distillation_by_hand():
    def outputs(features):
        return Outputs(torch.zeros(2, 2), torch.tensor([0, 1]), None, 1, 2, features=torch.tensor(features))

    batch = outputs([[3.0, 4.0], [0.0, 2.0]])
    batch.teacher = outputs([[1.0, 0.0], [0.0, -5.0]])
    assert FeatureDistillation(0.5).penalty(batch) == pytest.approx(0.5 * (0.4 + 2) / 2)


def test_objectives_add_up_and_a_live_teacher_sees_the_augmented_batch(npz):
    lwf, teachers, expected, losses = avalanche.training.regularization.LearningWithoutForgetting(), {}, [], []

    def by_hand(module, batch, _):
        task, student = module.cursor.task, copy.deepcopy(module.network)
        teacher = teachers.setdefault(task, copy.deepcopy(module.network).eval())
        (features, logits), (old_features, old_logits) = student(batch.x), teacher(batch.x)
        loss = cross_entropy(logits[:, : 2 * task + 2], batch.y)
        if task:
            loss += 0.7 * 2**2 * lwf._distillation_loss(logits, old_logits, list(range(2 * task)))
            loss += 3 * (1 - (normalize(features) * normalize(old_features)).sum(1)).mean()
        expected.append(loss.item())

    note = on("on_train_batch_end", lambda module, outputs, *_: losses.append(outputs["loss"].item()))
    model = tiny_model(objective=[LiveDistillation(0.7), FeatureDistillation(3)])
    fit(model, tiny_stream(npz, scenario="class", augment=True), on("on_train_batch_start", by_hand), note)
    assert losses == pytest.approx(expected, abs=1e-5)


def test_without_augmentation_a_live_teacher_equals_the_recorded_one(npz):
    live, recorded = (
        fit(tiny_model(objective=kind()), tiny_stream(npz)) for kind in (LiveDistillation, Distillation)
    )
    torch.testing.assert_close(live.state_dict(), recorded.state_dict())


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"objective": [DERPlusPlus(), ERACE()]}, "would count twice"),
        ({"replay": GDumb(), "objective": DERPlusPlus()}, "replays none beside new ones"),
        ({"replay": GDumb(), "update": AGEM()}, "builds on none"),
        ({"replay": BalancedReview(Joint()), "objective": LiveDistillation()}, "builds on none"),
        ({"objective": FeatureDistillation(), "freeze_backbone": True}, "frozen backbone"),
        ({"update": WeightAverage(), "reestimate_batch_norm": True}, "its own BatchNorm statistics"),
        ({"update": [WeightAverage(), WeightAverage(0.5)]}, "keep one"),
        ({"readout": NearestMean(), "buffer": PerClass(0)}, "needs exemplars"),
        ({"replay": GDumb(), "buffer": PerClass(0)}, "make it larger"),
        ({"objective": replay.BalancedSoftmax(), "learning": {"mixing": "share"}}, "mixing to union"),
        ({"objective": replay.BalancedSoftmax(), "retrieval": replay.MIR()}, "no retrieval"),
        ({"objective": replay.BalancedSoftmax(), "replay": Finetune()}, "replays none"),
        ({"readout": AGEM()}, "readout must be Readout"),
    ],
)
def test_a_combination_that_means_nothing_is_refused(npz, settings, reason):
    with pytest.raises(UsageError, match=reason):
        fit(tiny_model(**settings), tiny_stream(npz, scenario="class"))


BUILT_IN = [BalancedReview, GDumb, ClassBalanced, Herding, AGEM, WeightAverage, NearestMean, DERPlusPlus, ERACE]
BUILT_IN += [
    Distillation,
    LiveDistillation,
    FeatureDistillation,
    replay.MIR,
    replay.OnlineReservoir,
    replay.ClassMeans,
    replay.BalancedSoftmax,
]
BUILT_IN += [replay.EWC, replay.SI, replay.WA, replay.BiC, replay.LUCIR, replay.CLSER, replay.Mixup]
BUILT_IN += [replay.DynamicExpansion, cl_replay.ReviewForgotten]


@pytest.mark.parametrize("part", BUILT_IN)
def test_a_built_in_method_is_one_screen_of_public_names(part):
    source = re.sub(r'(?s) *""".*?"""\n', "", inspect.getsource(inspect.getmodule(part)))  # Without its docstrings.
    assert len(source.splitlines()) <= 58
    assert not re.search(r"\._(?!foreach_)[a-z]|cl_replay\.training", source)
    assert part.__name__ in {*cl_replay.__all__, *replay.__all__}
