"""Online buffers and retrieval."""

import copy
import csv
import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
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
from support_avalanche import B, Batches, host_of, nc
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from cl_replay import BalancedReview, Concurrent, Finetune, Hybrid, ReplayLoop, Sequential
from cl_replay.common.seeding import generator
from cl_replay.errors import UsageError
from cl_replay.integrations import StrategyPlugin
from cl_replay.models import MLP
from cl_replay.replay import (
    MIR,
    CrossEntropy,
    DERPlusPlus,
    GivenDissimilar,
    OnlineClassBalanced,
    OnlineReservoir,
    Uniform,
)
from cl_replay.replay.buffers import Memory
from cl_replay.results.metric_table import anytime_accuracy, stability_gap

ONE_PASS = {"epochs": 1, "batch_size": 5, "lr": 0.1, "momentum": 0, "weight_decay": 0, "decay_at": ()}


def online_model(replay=Concurrent(), capacity=12, **settings):
    settings = {"buffer": OnlineReservoir(capacity), "outputs": "all", "backbone": MLP([9]), **settings}
    return tiny_model(replay, {**ONE_PASS, **settings.pop("learning", {})}, **settings)


def plain_loop(net, stream, method):
    """Shares only the seeds of its draws with the engine."""
    optimizer, memory, seen = torch.optim.SGD(net.parameters(), lr=0.1), [], 0

    def draw(count, rng):
        rows = torch.randperm(len(memory), generator=rng)[:count]
        return [torch.stack(part) for part in zip(*(memory[row] for row in rows), strict=True)]

    for task in range(3):
        shuffle, first, second = (
            generator(0, name, task, 0, 0) for name in ("shuffle", "retrieval", "objective 0")
        )
        for rows in (40 * task + torch.randperm(40, generator=shuffle)).split(5):
            x, y = stream.train.x[rows] / 255, stream.train.y[rows]
            if method == "er" and memory:
                old_x, old_y, _ = draw(3, first)
                logits = net(torch.cat([x, old_x]))
                loss = cross_entropy(logits, torch.cat([y, old_y]))
            else:
                loss = cross_entropy(logits := net(x), y)
            if method == "der++" and memory:
                (old_x, _, stored), (other_x, other_y, _) = draw(3, first), draw(3, second)
                loss = loss + 0.7 * mse_loss(net(old_x), stored) + 0.4 * cross_entropy(net(other_x), other_y)
            if method in ("summed", "mir") and memory:
                old_x, old_y, _ = draw(8 if method == "mir" else 3, first)
                if method == "mir":
                    now, ahead = copy.deepcopy(net), copy.deepcopy(net)
                    cross_entropy(ahead(x), y).backward()
                    torch.optim.SGD(ahead.parameters(), lr=0.1).step()
                    after, before = (cross_entropy(each(old_x), old_y, reduction="none") for each in (ahead, now))
                    worst = (after - before).argsort(descending=True)[:3]
                    old_x, old_y = old_x[worst], old_y[worst]
                loss = loss + cross_entropy(net(old_x), old_y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            chances = torch.rand(5, generator=generator(0, "observe", seen), dtype=torch.float64)
            for *sample, chance in zip(x, y, logits.detach(), chances, strict=False):
                seen += 1
                if len(memory) < 12:
                    memory.append(sample)
                elif int(chance * seen) < 12:
                    memory[int(chance * seen)] = sample


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("er", {"retrieval": Uniform(3), "objective": CrossEntropy()}),
        ("der++", {"retrieval": Uniform(3), "objective": DERPlusPlus(0.7, 0.4, label_samples=3)}),
        ("summed", {"retrieval": Uniform(3, loss="sum"), "backbone": TinyNet()}),
        ("mir", {"retrieval": MIR(3, loss="sum", candidates=8), "backbone": TinyNet()}),
    ],
)
def test_online_methods_equal_a_hand_written_loop(npz, method, settings):
    stream, start = tiny_stream(npz, scenario="class", standardize="none"), []
    note = on(
        "on_fit_start", lambda m: start.append(copy.deepcopy(nn.Sequential(m.network.backbone, m.network.heads)))
    )
    model = fit(online_model(**settings, reestimate_batch_norm=False), stream, note)
    plain_loop(start[0], stream, method)
    ours = nn.Sequential(model.network.backbone, model.network.heads)
    torch.testing.assert_close(ours.state_dict(), start[0].state_dict(), atol=1e-5, rtol=0)
    assert model.history.samples_trained == 120 + 23 * (6 if method == "der++" else 3)


class OffByOne(OnlineReservoir):
    def observe(self, slots, labels, rng):
        before = slots.seen + np.arange(len(labels))
        chance = torch.rand(len(labels), generator=rng, dtype=torch.float64).numpy()
        places = np.where(before < self.capacity, before, (chance * before).astype(np.int64))
        return np.where(places < self.capacity, places, -1)


@pytest.mark.parametrize(
    ("buffer", "is_uniform"), [(OnlineReservoir(3), True), (OnlineClassBalanced(3), True), (OffByOne(3), False)]
)
def test_the_reservoir_is_uniform_at_every_step(buffer, is_uniform):
    counts = np.zeros((5, 10))
    for seed in range(1500):
        memory = Memory(buffer, seed)
        for step, positions in enumerate(torch.arange(10).split(2)):
            memory.observe(positions, torch.zeros(2).long())
            counts[step, memory.slots.positions] += 1
    chances = [stats.chisquare(counts[step, : 2 * step + 2]).pvalue for step in range(1, 5)]
    assert (min(chances) > 0.001) == is_uniform


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=8), min_size=1, max_size=12), st.integers(0, 15))
def test_online_class_balanced_is_full_and_drops_only_from_the_largest_classes(batches, capacity):
    memory, labels = Memory(OnlineClassBalanced(capacity), 0), np.concatenate(batches)
    for batch in batches:
        memory.observe(memory.slots.seen + torch.arange(len(batch)), torch.tensor(batch))
        held, seen = (
            np.bincount(x, minlength=5) for x in (labels[memory.slots.positions], labels[: memory.slots.seen])
        )
        assert len(set(memory.slots.positions)) == held.sum() == min(capacity, seen.sum())
        assert (held[held < seen] >= held.max() - 1).all()


def replayed_rows(model, stream):
    """For each step: its task and kind of stage, its new samples, and the tasks of its replayed ones."""
    steps = []

    class Watch(CrossEntropy):
        def loss(self, batch):
            new = batch.inputs[~batch.replayed].tolist()
            steps.append((batch.task, batch.step.is_review, new, batch.tasks[batch.replayed].tolist()))
            return super().loss(batch)

    model.method.losses["objective 0"] = Watch().loss
    fit(model, stream)
    return steps


def test_replay_starts_at_the_second_step_and_a_batch_can_take_several(npz):
    model = online_model(retrieval=Uniform(3, steps=2))
    steps = replayed_rows(model, tiny_stream(npz, scenario="class"))
    assert [len(replayed) for *_, replayed in steps] == [0, 0] + [3] * 46
    assert [new for _, _, new, _ in steps[::2]] == [new for _, _, new, _ in steps[1::2]]
    assert any(task in replayed for task, _, _, replayed in steps if task == 2)
    assert (model.memory.slots.seen, sum(model.memory.sizes)) == (120, 12)


def test_a_hybrid_and_a_balanced_review_follow_an_online_pass(npz):
    model = online_model(BalancedReview(Hybrid(GivenDissimilar([0]))), 30, review={"epochs": 1, "batch_size": 99})
    *learning, (*_, alone), (*_, whole) = (
        s for s in replayed_rows(model, tiny_stream(npz, scenario="class")) if s[0] == 2
    )
    assert {task for *_, replayed in learning for task in replayed} == {1, 2}
    assert alone == [0] * model.memory.sizes[0]
    assert np.bincount(whole).tolist() == model.memory.sizes


def test_a_review_of_a_task_that_has_left_the_buffer_is_skipped(npz):
    models = [
        fit(online_model(Sequential(), 1, seed=seed), tiny_stream(npz, scenario="class")) for seed in range(4)
    ]
    reviews = [(model.global_step - 24) // 2 for model in models]
    assert min(reviews) < 2 == sum(len(plan.stages) - 1 for plan in models[0].learner.plans)


@pytest.mark.parametrize("strategy", [BalancedReview(), Sequential()])
def test_stored_logits_stay_with_their_samples_in_steps_and_in_reviews(npz, strategy):
    first, checked = {}, []

    class Check(DERPlusPlus):
        def loss(self, batch):
            for row, x in enumerate(batch.inputs):
                key = x.numpy().tobytes()
                if batch.replayed[row]:
                    checked.append((batch.step.is_review, torch.equal(batch.columns["stored"][row], first[key])))
                first.setdefault(key, batch.logits[row].detach())
            return super().loss(batch)

    model = online_model(strategy, objective=Check(), learning={"epochs": 2})
    fit(model, tiny_stream(npz, scenario="class"))
    assert set(checked) == {(False, True), (True, True)}
    assert model.memory_bytes() == 12 * (192 + 6 * 4)


def test_evaluation_inside_tasks_leaves_the_weights_alone_and_gives_its_metrics(config, capsys):
    flags = ["fit", "--config", config, "--model.readout=[Head, NearestMean]", "--model.backbone.dropout=0.2"]
    cli(*flags, "--run_dir=plain")
    cli(*flags, "--run_dir=run", "--model.evaluate_every=1")
    assert same_weights(*(torch.load(f"{name}/last.ckpt")["state_dict"] for name in ("plain", "run")))
    found = results("run")
    assert [each["step"] for each in found["during"]] == list(range(1, 27))
    assert found["during"][-1]["row"] == found["matrix"][-1]
    logged = [row for row in csv.DictReader(Path("run/metrics.csv").read_text().splitlines()) if row["anytime/acc"]]
    assert found["acc_anytime"] == pytest.approx(np.mean([float(row["anytime/acc"]) for row in logged]))
    cli("report", "run", "--output=page.html", "--columns=all")
    assert all(words in Path("page.html").read_text() for words in ("stability gap</th>", 'alt="old tasks"'))


def test_anytime_accuracy_and_the_stability_gap_by_hand():
    matrix = torch.tensor([[0.9, 0, 0], [0.8, 0.6, 0], [0.7, 0.5, 1]], dtype=torch.float64)
    rows = [[0.5], [0.7, 0.1], [0.85, 0.55], [0.5, 0.3, 0.7]]
    during = [{"task": len(row) - 1, "row": row} for row in rows]
    assert anytime_accuracy(matrix, during) == pytest.approx((0.5 + 0.4 + 0.7 + 0.5) / 4)
    assert [stability_gap(matrix[:count], during) for count in (2, 3)] == pytest.approx([0.2, 0.3])


def test_a_blurry_stream_deals_a_share_of_each_task_to_the_others(npz):
    sharp, blurry = (tiny_stream(npz, scenario="class", blurry=share) for share in (0, 0.3))
    model = fit(online_model(outputs="seen"), blurry)
    sharp.setup()
    arrivals = [(blurry.labels(task) // 2).bincount().tolist() for task in range(3)]
    assert arrivals == [[28, 6, 6], [6, 28, 6], [6, 6, 28]]
    pairs = [sorted(zip(each.train.x.tolist(), each.train.y.tolist(), strict=True)) for each in (sharp, blurry)]
    assert pairs[0] == pairs[1] and model.metrics()["acc"] > 0.5
    with pytest.raises(UsageError, match="no task label"):
        tiny_stream(npz, blurry=0.1).setup()


def test_ways_to_standardise(npz):
    def standardised(**settings):
        model = fit(tiny_model(Finetune(), {"epochs": 1}), stream := tiny_stream(npz, **settings))
        return model.network.normalize(stream.train.x), stream.train.x / 255

    torch.testing.assert_close(*standardised(standardize="none"))
    x, pixels = standardised(mean=[0.1, 0.2, 0.3], std=0.5)
    torch.testing.assert_close(x, 2 * (pixels - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)))
    first, _ = standardised(standardize="first_task")
    torch.testing.assert_close(torch.std_mean(first[:40], (0, 2, 3), correction=0), (torch.ones(3), torch.zeros(3)))
    with pytest.raises(UsageError, match="divide them by 255"):
        standardised(mean=120, std=60)


def test_xavier_starts_every_layer_and_all_outputs_are_open(npz):
    start = []
    note = on("on_train_batch_start", lambda module, *_: start.append(copy.deepcopy(module.network)))
    fit(online_model(init="xavier", backbone=MLP([200])), tiny_stream(npz, scenario="class"), note, max_steps=1)
    for layer in (start[0].backbone[1], start[0].heads):
        assert layer.weight.abs().max().item() == pytest.approx((6 / sum(layer.weight.shape)) ** 0.5, rel=0.01)
        assert not layer.bias.any()
    assert not start[0].hidden.any()


def test_the_plain_loop_replays_from_the_second_step_and_resumes_inside_a_pass():
    def new():
        return ReplayLoop(BalancedReview(), OnlineClassBalanced(8), seed=0, retrieval=Uniform(3))

    def steps(loop):
        for task in range(loop.task, 3):
            for stage in loop.stages([(100 * task + i, 2 * task + i % 2) for i in range(20)]):
                yield from ((stage.is_review, x.tolist()) for x, _ in stage.batches(8 if stage.is_review else 5))

    whole, seen = list(steps(loop := new())), set()
    assert [len(x) for _, x in whole] == [5] + [8] * 13
    for is_review, x in whole:
        first_kept = 0 if is_review else 5
        assert seen >= set(x[first_kept:]) and seen.isdisjoint(x[:first_kept])
        seen |= set(x)
    assert sorted(np.bincount(loop.memory.slots.labels)) == [1, 1, 1, 1, 2, 2]

    list(itertools.islice(steps(first := new()), 7))
    torch.save(first.state_dict(), "state.pt")
    (second := new()).load_state_dict(torch.load("state.pt"))
    assert list(steps(second)) == whole[6:]
    with pytest.raises(UsageError, match=r"stage\.batches"):
        next(new().stages([(0, 0)]))[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("pieces", [False, True])
def test_the_plugin_replays_from_the_second_step(pieces):
    plugin = StrategyPlugin(Concurrent(), OnlineReservoir(12), retrieval=Uniform(3))
    stream = B.scenarios.online.split_online_stream(nc().train_stream, 10) if pieces else nc().train_stream
    host_of(nn.Linear(8, 6), [plugin, batches := Batches()], train_mb_size=10).train(stream)
    steps, seen = [x[:, 0].tolist() for x in batches.seen], set()
    assert [len(x) for x in steps] == [10] + [13] * 11
    for x in steps:
        assert seen >= set(x[10:]) and seen.isdisjoint(x[:10])
        seen |= set(x)
    assert (len(seen), plugin.memory.seen, sum(plugin.memory.sizes)) == (120, 120, 12)


def test_what_online_replay_cannot_mean_is_refused():
    for make, message in (
        (lambda: online_model(learning={"mixing": "share"}), r"unset model\.learning\.mixing"),
        (lambda: MIR(10, candidates=10), "more candidates"),
        (lambda: ReplayLoop(Concurrent(), OnlineReservoir(5), retrieval=MIR()), "must be Uniform"),
        (lambda: StrategyPlugin(Concurrent(), retrieval=Uniform()), "needs an online buffer"),
    ):
        with pytest.raises(UsageError, match=message):
            make()


@pytest.mark.slow
def test_two_processes_give_one_processs_result_and_resume(config):
    flags = ["fit", "--config", config, "--model.backbone.batch_norm=false", "--data.scenario=class"]
    flags += ["--model.buffer=OnlineReservoir", "--model.buffer.capacity=12", "--model.objective=DERPlusPlus"]
    flags += ["--model.retrieval=MIR", "--model.retrieval.samples=3", "--model.evaluate_every=4"]
    cli(*flags, "--run_dir=one", *dump("one"))
    cli(*flags, "--run_dir=two", "--trainer.max_steps=9")
    resume = [*flags, "--ckpt_path=two/last.ckpt", "--trainer.devices=2", *dump("two")]
    run_python("-m", "cl_replay", *resume, env=LOOPBACK)
    one, first, second = (torch.load(f"{name}.pt") for name in ("one-0", "two-0", "two-1"))
    assert same_weights(first["weights"], second["weights"])
    torch.testing.assert_close([first["weights"], first["kept"]], [one["weights"], one["kept"]], atol=1e-5, rtol=0)
    assert results("two")["during"] == results("one")["during"]
