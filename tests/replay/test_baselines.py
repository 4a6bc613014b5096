import copy

import numpy as np
import pytest
import torch
from support import fit, on, results, same_weights, tiny_model, tiny_stream
from support_avalanche import avalanche
from torch import nn
from torch.nn.functional import cross_entropy

from cl_replay import BalancedReview, Concurrent, Finetune, Joint, Sequential
from cl_replay.errors import UsageError
from cl_replay.linear import Orthonormal, Problem, expected_errors
from cl_replay.metrics import ForwardTransfer
from cl_replay.replay import ERACE, BalancedSoftmax, CrossEntropy, DERPlusPlus, OwnLoss, Reservoir, TaskBalanced
from cl_replay.replay.objectives import Outputs
from cl_replay.training import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers specified")
Y = torch.tensor([0, 1, 2, 0, 3, 4, 4, 3, 4])
REPLAYED = torch.arange(9) < 4


def their_step(kind, x, memory, **options):
    """The loss and gradient of one step of Avalanche's own training loop."""
    torch.manual_seed(1)
    model = nn.Linear(3, 6)
    ours = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    host = kind(
        model=model, optimizer=optimizer, criterion=cross_entropy, batch_size_mem=4, evaluator=None, **options
    )
    host.experience, host.is_training, host.plugins = None, True, []
    host.replay_loader = iter([memory])
    host.dataloader = [[x[~REPLAYED], Y[~REPLAYED], torch.zeros(5)]]
    host.training_epoch()
    return ours, host.loss.squeeze(), model.weight.grad


def test_der_agrees_with_avalanche():
    x, stored = torch.randn(9, 3), torch.randn(4, 6)
    model, *theirs = their_step(
        avalanche.training.DER, x, (x[:4], Y[:4], torch.zeros(4), stored), alpha=0.3, beta=0.7
    )
    table = torch.cat([stored, torch.full((5, 6), -torch.inf)])
    loss = DERPlusPlus(0.3, 0.7).loss(Outputs(model(x), Y, REPLAYED, 1, 6, columns={"stored": table}))
    torch.testing.assert_close([loss, *torch.autograd.grad(loss, model.weight)], theirs)


def test_er_ace_agrees_with_avalanche():
    x = torch.randn(9, 3)
    model, *theirs = their_step(avalanche.training.ER_ACE, x, (x[:4], Y[:4], torch.zeros(4)))
    loss = ERACE().loss(Outputs(model(x), Y, REPLAYED, 1, 6))
    torch.testing.assert_close([loss, *torch.autograd.grad(loss, model.weight)], theirs)


def test_objectives_in_a_review():
    logits, everything = torch.randn(9, 6), torch.ones(9, dtype=torch.bool)
    stored = logits + 2
    stored[:, 5] = -torch.inf
    review, entropy = Outputs(logits, Y, everything, 1, 6, columns={"stored": stored}), cross_entropy(logits, Y)
    torch.testing.assert_close(ERACE().loss(review), entropy)
    torch.testing.assert_close(DERPlusPlus(0.1, 0.5).loss(review), 0.1 * 4 + 0.5 * entropy)


def test_an_own_loss_sees_each_rows_own_head():
    logits = torch.tensor([[1, 2, -np.inf, -np.inf], [-np.inf, -np.inf, 3, 4]])
    seen = []
    OwnLoss(lambda *pair: seen.extend(pair) or pair[0].sum()).loss(
        Outputs(logits, torch.tensor([1, 2]), None, 1, 2)
    )
    assert [part.tolist() for part in seen] == [[[1, 2], [3, 4]], [1, 0]]


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_stored_logits_stay_with_their_samples_as_the_buffer_shrinks_and_resumes(npz, scenario):
    stream, teachers, checked = tiny_stream(npz, scenario=scenario), {}, []

    def remember(module):
        if module.cursor.stage == module.cursor.epoch == 0:
            teachers[module.cursor.task - 1] = copy.deepcopy(module.network).eval()

    def check(module, batch, _):
        if not module.cursor.task:
            return
        for x, task, stored in zip(batch.x, batch.task.tolist(), batch.columns["stored"], strict=True):
            if task == module.cursor.task:
                assert stored.isneginf().all()
                continue
            expected = teachers[task](x[None], task)[0]
            expected[2 * task + 2 :] = -torch.inf
            torch.testing.assert_close(stored, expected)
            checked.append(task)

    def model():
        return tiny_model(objective=DERPlusPlus(), buffer=Reservoir(14))

    whole = fit(model(), stream, on("on_train_epoch_start", remember), on("on_train_batch_start", check))
    assert set(checked) == {0, 1}
    fit(model(), stream, RunFolder("run"), max_steps=21)
    assert same_weights(fit(model(), stream, ckpt_path="run/last.ckpt"), whole)


@pytest.mark.parametrize("strategy", [Concurrent(), Sequential()])
@pytest.mark.parametrize(("objective", "pushed"), [(ERACE(), False), (CrossEntropy(), True)])
def test_er_ace_never_lets_a_new_sample_push_an_old_class_down(npz, strategy, objective, pushed):
    pushes, logits = [], []

    def keep(layer, inputs, output):
        if output.requires_grad:
            output.retain_grad()
            logits.append(output)

    def note(module, _, batch, *rest):
        task = module.cursor.task
        if task and module.stage_kind == "learning":
            pushes.append(bool(logits[-1].grad[batch.task == task, : 2 * task].any()))

    watch = on("on_fit_start", lambda module: module.network.heads.register_forward_hook(keep))
    model = tiny_model(strategy, objective=objective)
    fit(model, tiny_stream(npz, scenario="class"), watch, on("on_train_batch_end", note))
    assert set(pushes) == {pushed}


@pytest.mark.parametrize("outputs", ["seen", "all"])
def test_balanced_softmax_weighs_each_class_by_its_count_while_it_learns_beside_memory(npz, outputs):
    stream, kinds = tiny_stream(npz, scenario="class"), set()

    class Checked(BalancedSoftmax):
        def loss(self, batch):
            counts = torch.ones(6)
            if batch.task and not batch.step.is_review:
                new = stream.labels(batch.task).bincount(minlength=6)
                counts = new + 4 * (torch.arange(6) < 2 * batch.task)
            weighted = counts * batch.logits.exp()
            expected = -(weighted[range(len(batch.y)), batch.y] / weighted.sum(1)).log().mean()
            torch.testing.assert_close(super().loss(batch), expected)
            kinds.add((batch.task, batch.step.is_review))
            return super().loss(batch)

    fit(tiny_model(BalancedReview(), objective=Checked(), outputs=outputs), stream)
    assert kinds == {(0, False), (1, False), (1, True), (2, False), (2, True)}


def test_meaningless_combinations_are_refused(npz):
    with pytest.raises(UsageError, match="never compete in the task scenario"):
        fit(tiny_model(objective=BalancedSoftmax()), tiny_stream(npz))
    with pytest.raises(UsageError, match="never compete in the task scenario"):
        fit(tiny_model(objective=ERACE()), tiny_stream(npz))
    with pytest.raises(UsageError, match="Finetune replays none"):
        tiny_model(Finetune(), objective=DERPlusPlus())
    with pytest.raises(UsageError, match="adds no classes"):
        tiny_stream(npz, kind="permuted", scenario="class")


def test_joint_training_is_one_stage_on_all_data(npz):
    model = tiny_model(Joint(), {"mixing": "share"})
    fit(model, tiny_stream(npz, scenario="class"), RunFolder("run", keep_task_checkpoints=True))
    found = results("run")
    assert [plan["stages"] for plan in found["plans"]] == [[], [], [[2, 0, 1]]]
    assert (found["samples_trained"], found["bwt"], found["matrix"][1]) == (2 * 120, None, [None] * 3)
    assert found["acc"] > 0.8
    theory = expected_errors(Joint(), TaskBalanced(24), Problem(truths=Orthonormal()))
    assert theory.generalization == pytest.approx(1.204792, abs=5e-7)
    assert np.isnan(theory.forgetting)


@pytest.mark.parametrize(("scenario", "widths"), [("task", [2, 2, 2]), ("class", [2, 4, 6]), ("domain", [2, 2, 2])])
def test_what_a_sample_is_classified_among(npz, scenario, widths):
    seen = {}

    def note(module, batch, _):
        seen[module.cursor.task] = set(module.network(batch.x, batch.task).isfinite().sum(1).tolist())

    model = fit(tiny_model(Concurrent()), tiny_stream(npz, scenario=scenario), on("on_train_batch_start", note))
    assert list(seen.values()) == [{width} for width in widths]
    assert model.network.heads.out_features == (2 if scenario == "domain" else 6)
    assert ("fwt" in model.metrics()) == (scenario == "domain")


def test_forward_transfer(npz):
    metric = ForwardTransfer(untrained=[0.1, 0.2, 0.3])
    for after, task, right in ((0, 1, 5), (1, 2, 4), (2, 2, 9)):
        metric.update((torch.arange(10) < right).long(), torch.ones(10).long(), task, after)
    assert metric.compute() == pytest.approx((0.3 + 0.1) / 2)

    start = []
    note = on("on_fit_start", lambda module: start.append(copy.deepcopy(module.network).eval()))
    model = fit(tiny_model(), stream := tiny_stream(npz, kind="rotated"), note)
    untrained = [float((start[0](x, 0).argmax(1) == y).double().mean()) for x, y in stream.test]
    matrix = model.history.matrix
    assert model.metrics()["fwt"] == pytest.approx((matrix[0][1] - untrained[1] + matrix[1][2] - untrained[2]) / 2)
    assert (matrix[0][2], model.metrics()["acc"]) == (None, pytest.approx(np.mean(matrix[2])))


def test_permuted_and_rotated_streams(npz):
    rotated, permuted = (
        tiny_stream(npz, kind=kind, num_tasks=2, validation=0.2) for kind in ("rotated", "permuted")
    )
    rotated.setup(), permuted.setup()
    first, second = rotated.train.x.chunk(2)
    assert (second.int() - first.rot90(1, (2, 3)).int()).abs().max() <= 1
    assert torch.equal(rotated.labels(0), rotated.labels(1))

    # One permutation serves training and evaluation, and all channels.
    plain, shuffled = (
        torch.cat([permuted.train.x[:].chunk(2)[t], permuted.test[t].x[:]]).flatten(2) for t in (0, 1)
    )
    pixels, moved = (x.flatten(0, 1).T.tolist() for x in (plain, shuffled))
    assert sorted(pixels) == sorted(moved) and pixels != moved
