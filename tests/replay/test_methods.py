"""EWC, SI, WA, BiC, LUCIR, CLS-ER and mixup, each against a hand calculation or another library."""

import copy

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from support import fit, on, same_weights, tiny_model, tiny_stream
from torch import nn
from torch.nn.functional import cross_entropy, margin_ranking_loss, mse_loss, normalize

from cl_replay import Concurrent, Finetune, GDumb, Joint, replay
from cl_replay.errors import UsageError
from cl_replay.models import MLP, Cosine
from cl_replay.replay import CLSER, EWC, LUCIR, SI, WA, BiC, Mixup
from cl_replay.training import RunFolder, extend

pytestmark = pytest.mark.counts_flops

PLAIN_SGD = {"momentum": 0, "weight_decay": 0, "decay_at": (), "lr": 0.02}


def train(objective, stream, *callbacks, strategy=Concurrent(), learning=PLAIN_SGD, **settings):
    model = tiny_model(strategy, learning, backbone=MLP([6]), objective=objective, **settings)
    return fit(model, stream, *callbacks, precision="64-true")


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def assert_losses(objective, stream, by_hand, **settings):
    """`by_hand` gets the network, those from the starts of the tasks so far, and the batch."""
    starts, expected, losses = {}, [], []

    def before(module, batch, _):
        starts.setdefault(module.cursor.task, copy.deepcopy(module.network))
        expected.append(by_hand(module.network, list(starts.values()), batch).item())

    after = on("on_train_batch_end", lambda module, outputs, *_: losses.append(outputs["loss"].item()))
    model = train(objective, stream, on("on_train_batch_start", before), after, **settings)
    assert losses == pytest.approx(expected, abs=1e-6)
    return model, list(starts.values())


def fisher_by_hand(network, stream, task, kind):
    total = 0
    for x, y in zip(stream.train.x[40 * task :][:40], stream.labels(task), strict=True):
        logs = network(x[None])[1][0, : 2 * task + 2].log_softmax(0)
        for label in range(len(logs)) if kind == "sampled" else [y]:
            square = flat(torch.autograd.grad(logs[label], list(network.parameters()), retain_graph=True)).square()
            total += square * (1 if kind == "empirical" else logs[label].exp().item())
    return total / 40


@pytest.mark.parametrize(("decay", "kind"), [(None, "empirical"), (0.5, "weighted")])
def test_ewcs_gradient_is_that_of_the_published_penalty(npz, decay, kind):
    stream, ends, fishers, gaps = tiny_stream(npz, scenario="class"), [], [], []

    def end(module):
        ends.append(flat(module.network.parameters()).detach())
        with torch.enable_grad():
            fishers.append(fisher_by_hand(module.network, stream, len(ends) - 1, kind))

    def check(module, _):
        batch, parameters = batches[-1], list(module.network.parameters())
        loss = cross_entropy(module.network(batch.x, 0), batch.y)
        for age, (anchor, own) in enumerate(zip(ends[::-1], fishers[::-1], strict=True)):
            anchor, own = (anchor, own) if decay is None else (ends[-1], decay**age * own)
            loss = loss + 3 / 2 * (own * (flat(parameters) - anchor).square()).sum()
        gaps.append((flat(torch.autograd.grad(loss, parameters)) - flat(p.grad for p in parameters)).abs().max())

    batches = []
    note = on("on_train_batch_start", lambda module, batch, _: batches.append(batch))
    checks = on("on_validation_end", end), on("on_before_optimizer_step", check)
    model = train(EWC(3, decay, kind), stream, note, *checks, strategy=Finetune())
    assert max(gaps) < 1e-9 and not same_weights(model, train(EWC(0), stream, strategy=Finetune()))


def test_the_sampled_fisher_is_the_true_one_on_average(npz):
    stream, found = tiny_stream(npz, num_tasks=1, class_order=[0, 1], scenario="class"), []

    class Often(EWC):
        def after_task(self, view):
            for _ in range(10):
                super().after_task(view)
            found.append(flat(view.state[f"importance {name}"] for name, _ in view.network.named_parameters()) / 5)

    expected = fisher_by_hand(train(Often(), stream, learning={"lr": 1e-4}).network, stream, 0, "sampled")
    assert (found[0] - expected).norm() < 0.1 * expected.norm()


class Branching(nn.Module):
    """It reads its input's values, which `vmap` cannot follow, and runs one layer twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(192, 6), nn.Linear(6, 6)

    def forward(self, x):
        x = self.second(self.first(x.flatten(1)).tanh())
        return self.second(x.tanh()) if x.isfinite().all() else x


def test_the_fisher_of_a_network_that_branches_on_its_input(npz):
    stream, found = tiny_stream(npz, num_tasks=1, class_order=[0, 1], scenario="class"), []

    class Watched(EWC):
        def after_task(self, view):
            super().after_task(view)
            found.append(2 * flat(view.state[f"importance {name}"] for name, _ in view.network.named_parameters()))

    model = fit(tiny_model(Finetune(), backbone=Branching(), objective=Watched(fisher="weighted")), stream)
    torch.testing.assert_close(found[0], fisher_by_hand(model.network, stream, 0, "weighted"), rtol=1e-3, atol=1e-8)


class ToldTheTask(nn.Module):
    takes_task = True

    def __init__(self):
        super().__init__()
        self.shared, self.shifts = nn.Linear(192, 6), nn.Embedding(3, 6)

    def forward(self, x, task):
        return (self.shared(x.flatten(1)) + (0 if task is None else self.shifts(task))).tanh()


def test_the_fisher_of_a_backbone_that_is_told_the_task(npz):
    stream, gaps = tiny_stream(npz, scenario="task"), []

    class Watched(EWC):
        def after_task(self, view):
            super().after_task(view)
            parameters, expected = view.network.shared_parameters(), 0
            for batch in view.only("new").batches(1):
                with torch.enable_grad():
                    loss = cross_entropy(view.network(batch.x, batch.task), batch.y)
                    expected += flat(torch.autograd.grad(loss, list(parameters.values()))).square() / 40
            found = 2 * flat(view.state[f"importance {name}"] for name in parameters)
            gaps.append(float((found - expected).norm() / expected.norm()))

    fit(tiny_model(Finetune(), backbone=ToldTheTask(), objective=Watched(decay=0, fisher="empirical")), stream)
    assert gaps == pytest.approx([0, 0, 0], abs=1e-4)


def test_si_by_hand(npz):
    paths = {}

    def by_hand(network, starts, batch):
        now, points = flat(network.parameters()), [flat(each.parameters()).detach() for each in starts]
        importance = sum(paths[t] / ((points[t + 1] - points[t]).square() + 0.01) for t in range(len(starts) - 1))
        loss = cross_entropy(network(batch.x, 0), batch.y) + 0.5 * (importance * (now - points[-1]).square()).sum()
        gradient = flat(torch.autograd.grad(loss, list(network.parameters())))
        paths[len(starts) - 1] = paths.get(len(starts) - 1, 0) + 0.02 * gradient.square()  # A step of plain SGD.
        return loss

    assert_losses(SI(0.5, 0.01), tiny_stream(npz, scenario="class"), by_hand)


@pytest.mark.parametrize("objective", [EWC(), SI()])
def test_a_penalty_leaves_other_tasks_heads_alone(npz, objective):
    rows = []
    note = on("on_validation_end", lambda module: rows.append(module.network.heads.weight[:2].detach().clone()))
    train(objective, tiny_stream(npz), note, strategy=Finetune(), learning={"weight_decay": 0.1, "lr": 0.001})
    assert torch.equal(rows[0], rows[2])


def blended(network, starts, batch):
    old, logits = 2 * len(starts) - 2, network(batch.x, 0)
    soft = (starts[-1](batch.x)[1][:, :old] / 2).softmax(1) * (logits[:, :old] / 2).log_softmax(1)
    return 2 / (old + 2) * cross_entropy(logits, batch.y) - old / (old + 2) * soft.sum() / len(batch.y)


def test_wa_by_hand(npz):
    stream, trained = tiny_stream(npz, scenario="class"), []
    model, _ = assert_losses(WA(), stream, blended)
    train(
        WA(),
        stream,
        on("on_train_batch_end", lambda module, *_: trained.append(copy.deepcopy(module.network.heads))),
    )
    before, after = trained[-1], model.network.heads
    factor = before.weight[:4].norm(dim=1).mean() / before.weight[4:].norm(dim=1).mean()
    torch.testing.assert_close(after.weight, torch.cat([before.weight[:4], factor * before.weight[4:]]))
    assert torch.equal(after.bias, before.bias) and abs(factor - 1) > 1e-3


def test_bic_by_hand_and_against_scipy(npz):
    stream, held = tiny_stream(npz, scenario="class"), []

    class Watched(BiC):
        def after_task(self, view):
            held[:] = view.only("held_out").batches()
            super().after_task(view)

    model, starts = assert_losses(Watched(validation=0.3), stream, blended, buffer=replay.PerClass(10))
    x, y = (torch.cat([getattr(batch, name) for batch in held]) for name in "xy")
    assert y.bincount().tolist() == [3] * 6 and model.history.samples_trained == 2 * (40 + 60 - 12 + 80 - 18)
    layer, earlier = (each.parts["objective 0"] for each in (model.network, starts[-1]))
    logits = earlier(model.network.heads(model.network.features(x))).detach().numpy()

    def loss(pair):
        corrected = np.hstack([logits[:, :4], pair[0] * logits[:, 4:] + pair[1]])
        return -log_softmax(corrected, 1)[range(len(y)), y].mean() + 1e-4 * ((pair[0] - 1) ** 2 + pair[1] ** 2)

    scale, shift = minimize(loss, [1.0, 0.0], tol=1e-9).x
    assert layer.scale.tolist() == pytest.approx([1, 1, *earlier.scale[2:4].tolist(), scale, scale], abs=1e-3)
    assert layer.shift.tolist() == pytest.approx([0, 0, *earlier.shift[2:4].tolist(), shift, shift], abs=1e-3)


def test_lucir_by_hand(npz):
    def by_hand(network, starts, batch):
        old, (features, _) = 2 * len(starts) - 2, network(batch.x)
        cosines = (normalize(features) @ normalize(network.heads.weight).T)[:, : old + 2]
        loss = cross_entropy(network.heads.scale * cosines, batch.y)
        if old:
            loss += (
                5 * (old / 2) ** 0.5 * (1 - (normalize(features) * normalize(starts[-1](batch.x)[0])).sum(1)).mean()
            )
        if (rows := batch.y < old).any():
            own, rival = cosines[rows, batch.y[rows]], cosines[rows, old:].amax(1)
            loss += margin_ranking_loss(own, rival, torch.ones_like(own), margin=0.5)
        return loss

    stream = tiny_stream(npz, scenario="class")
    model, starts = assert_losses(LUCIR(negatives=1), stream, by_hand, head=Cosine(), learning={"lr": 0.01})
    rows = starts[-1].heads.weight
    mean = normalize(starts[-1].features(stream.train.x[stream.train.y == 5])).mean(0)
    torch.testing.assert_close(rows[5], normalize(mean, dim=0) * rows[:4].norm(dim=1).mean())
    assert (model.network.heads.weight == rows).all(1).tolist() == [True] * 4 + [False] * 2


def test_cls_er_by_hand(npz):
    copies, steps, stream = [], [], tiny_stream(npz, scenario="class")

    def follow(network):
        for own, decay in zip(copies, (0.5, 0.9), strict=True):
            for average, parameter in zip(own.parameters(), network.parameters(), strict=True):
                average.data.lerp_(parameter.data, 1 - min(1 - 1 / (len(steps) + 1), decay))

    def by_hand(network, starts, batch):
        copies[:] = copies or [copy.deepcopy(network), copy.deepcopy(network)]
        follow(network)
        steps.append(batch)
        loss, x, y = cross_entropy(network(batch.x, 0), batch.y), batch.x[batch.replayed], batch.y[batch.replayed]
        if len(y):
            answers = [each(x, 0) for each in copies]
            surer = [max((a[row] for a in answers), key=lambda z: z.softmax(0)[y[row]]) for row in range(len(y))]
            loss += 2 * mse_loss(network(x, 0), torch.stack(surer))
        return loss

    model, _ = assert_losses(CLSER(2, (0.5, 0.9), (1, 1)), stream, by_hand, outputs="all")
    follow(model.network)
    torch.testing.assert_close(model(stream.test[0].x), copies[1](stream.test[0].x, 0), atol=1e-6, rtol=0)


def test_cls_er_with_no_weight_trains_as_plain_replay_does_and_skips_updates_by_chance(npz):
    model = fit(tiny_model(Concurrent(), objective=CLSER(0, (0, 0), (1, 1e-9))), tiny_stream(npz))
    assert same_weights(model, fit(tiny_model(Concurrent()), tiny_stream(npz)))
    state, weight = model.method.states["objective 0"], model.network.backbone[0].weight
    assert torch.allclose(state["plastic backbone.0.weight"], weight, atol=1e-6)
    assert not torch.allclose(state["stable backbone.0.weight"], weight, atol=1e-3)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_mixup_by_hand(npz, scenario):
    shares, gaps = [], []

    class Watched(Mixup):
        def loss(self, batch):
            raw, share = batch.step.batch, batch.columns["mixup share"][0].item()
            rest = (batch.inputs - share * raw.x).flatten(1)
            other = torch.cdist(rest, (1 - share) * raw.x.flatten(1)).argmin(1)
            assert sorted(other.tolist()) == list(range(len(other)))
            x, network = share * raw.x + (1 - share) * raw.x[other], batch.step.network
            own, others = (cross_entropy(network(x, raw.task[rows]), raw.y[rows]) for rows in (slice(None), other))
            shares.append(share)
            gaps.append(abs(super().loss(batch) - share * own - (1 - share) * others))
            return super().loss(batch)

    train(Watched(2.0), tiny_stream(npz, scenario=scenario), learning={"epochs": 20, "lr": 0.01})
    assert max(gaps) < 1e-5
    assert (np.mean(shares), np.var(shares)) == pytest.approx((0.5, 0.05), abs=0.04)  # Those of Beta(2, 2).


@pytest.mark.parametrize(
    "objective", [EWC(), EWC(decay=1), SI(), WA(), BiC(), LUCIR(), CLSER(0.1, (0.5, 0.5)), Mixup()]
)
def test_each_goes_on_in_an_extension(npz, objective):
    stream = tiny_stream(npz, scenario="class", num_tasks=2, class_order=[0, 1, 2, 3])
    head = {"head": Cosine()} if isinstance(objective, LUCIR) else {}
    fit(
        tiny_model(Concurrent(), {"epochs": 8, "lr": 0.01}, objective=objective, **head),
        stream,
        RunFolder("parent"),
    )
    model = fit(*extend("parent", npz, class_order=[4, 5]))
    assert model.history.matrix[-1][-1] > 0.25 and model.metrics()["acc"] > 0.25  # Chance is a sixth.


@pytest.mark.parametrize(
    ("settings", "scenario", "reason"),
    [
        ({"objective": EWC(), "replay": Joint()}, "class", "builds on none"),
        ({"objective": SI(), "replay": GDumb()}, "class", "builds on none"),
        ({"objective": WA()}, "task", "never compete"),
        ({"objective": WA(), "head": Cosine()}, "class", "linear head"),
        ({"objective": WA(), "update": replay.WeightAverage()}, "class", "evaluates other weights"),
        ({"objective": [BiC(), CLSER()]}, "class", "evaluates other weights"),
        ({"objective": BiC(), "replay": Finetune()}, "class", "replays none"),
        ({"objective": BiC(), "buffer": replay.PerClass(1)}, "class", "two of a class"),
        ({"objective": BiC(), "buffer": replay.OnlineReservoir(9)}, "class", "held out"),
        ({"objective": LUCIR()}, "class", "Cosine"),
        ({"objective": CLSER(), "replay": Finetune()}, "class", "replays none"),
        ({"objective": [Mixup(), WA()]}, "class", "count twice"),
    ],
)
def test_a_combination_that_means_nothing_is_refused(npz, settings, scenario, reason):
    with pytest.raises(UsageError, match=reason):
        fit(tiny_model(**settings), tiny_stream(npz, scenario=scenario))


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": [CLSER(), CLSER(0.1)]},
        {"objective": CLSER(), "update": replay.WeightAverage()},
        {"update": [replay.WeightAverage()] * 2},
    ],
)
def test_two_averages_to_evaluate_are_refused_before_any_training(settings):
    with pytest.raises(UsageError, match="evaluates other weights"):
        tiny_model(**settings)
