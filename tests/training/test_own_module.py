"""A user's own LightningModule or loop gets the matrix, the metrics and a place in reports."""

import csv
import runpy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, Timer, TQDMProgressBar
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from support import (
    EXAMPLES,
    Digits,
    cli,
    digit_tasks,
    fit,
    on,
    quiet_trainer,
    results,
    same_weights,
    tiny_stream,
)
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import ChainDataset, DataLoader, TensorDataset

from cl_replay import Concurrent, Finetune, GDumb, Joint, ReplayLoop, Scorecard, Sequential
from cl_replay.errors import UsageError
from cl_replay.experiments.runs import find_runs
from cl_replay.replay import OnlineReservoir, PerClass, Recipe
from cl_replay.training import OwnModel, RunFolder, fit_tasks

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers", "ignore:.*no logger configured")


def two_epochs(stage):
    return quiet_trainer(max_epochs=1 if stage.is_review else 2)


@pytest.mark.parametrize(("strategy", "buffer"), [(Sequential(), PerClass(3)), (Concurrent(), OnlineReservoir(6))])
def test_it_equals_a_hand_written_loop(strategy, buffer):
    train, test = digit_tasks(3)
    module, by_hand, rows = Digits(), Digits(), []
    by_hand.load_state_dict(module.state_dict())
    card = fit_tasks(module, ReplayLoop(strategy, buffer, seed=1), train, test, two_epochs, batch_size=10)
    loop = ReplayLoop(strategy, buffer, seed=1)
    for task, dataset in enumerate(train):
        for stage in loop.stages(dataset):
            optimizer = torch.optim.Adam(by_hand.parameters(), 0.01)
            for _ in range(1 if stage.is_review else 2):
                for x, y in stage.batches(10):
                    optimizer.zero_grad()
                    cross_entropy(by_hand(x), y).backward()
                    optimizer.step()
        right = [int((by_hand(x).argmax(1) == y).sum()) for x, y in (each.tensors for each in test[: task + 1])]
        rows.append([count / 24 for count in right] + [None] * (2 - task))
    assert same_weights(module, by_hand)
    assert card.matrix == rows


def test_the_examples_log_and_are_reported(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    for name in ("own_module.py", "scored_loop.py"):
        assert len((EXAMPLES / name).read_text().splitlines()) <= 15
        runpy.run_path(str(EXAMPLES / name))
    folder = Path("runs/lightning_logs/version_0")
    found, logged = results(folder), list(csv.DictReader((folder / "metrics.csv").read_text().splitlines()))
    assert [float(logged[-1][key]) for key in ("acc", "bwt")] == [found["acc"], found["bwt"]]
    assert [float(logged[-1][f"accuracy/task_{task}"]) for task in range(5)] == found["matrix"][-1]
    steps = [int(row["step"]) for row in logged]
    assert steps == sorted(steps) and any(row["loss"] for row in logged) and found["acc"] > 0.7
    for run in (folder, "runs/mine"):
        capsys.readouterr()
        cli("report", run)
        assert f"{100 * results(run)['acc']:.2f}" in capsys.readouterr().out
    cli("report", "runs", "--output=page.html")
    assert "<img" in Path("page.html").read_text("utf-8")


def test_a_report_pairs_seeds_and_keeps_other_settings_apart(capsys):
    for seed in (0, 1):
        for strategy, lr in ((Concurrent(), 0.01), (Finetune(), 0.01), (Finetune(), 0.02)):
            folder = f"runs/{seed}-{type(strategy).__name__}-{lr}"
            fit_tasks(Digits(lr), ReplayLoop(strategy, seed=seed), *digit_tasks(2), two_epochs, folder)
    capsys.readouterr()
    cli("report", "runs", "--format=csv")
    rows = [row for row in csv.DictReader(capsys.readouterr().out.splitlines()) if row["metric"] == "acc"]
    assert [(row["seeds"], "lr=0.02" in row["variant"]) for row in rows] == [
        ("2", False),
        ("2", False),
        ("2", True),
    ]


def test_a_scorecard_gives_the_worked_example():
    loop = ReplayLoop(Finetune(), PerClass(0))
    card = Scorecard(loop, 3, "run", test_sizes=[100, 100, 200])
    for row in ([0.9], [0.6, 0.8, 0.1], [0.5, 0.7, 1]):
        list(loop.stages(digit_tasks(1)[0][0]))
        logged = card.add(row)
        assert (results("run")["complete"], "bwt" in logged) == (loop.task == 3, loop.task > 1)
    expected = {"acc": 0.7333, "bwt": -0.2667, "bwt_final": -0.25, "acc_pooled": 0.8}
    assert {key: results("run")[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    with pytest.raises(UsageError, match="would be lost"):
        Scorecard(loop, 3, "run")


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([[90.0]], "fractions"),
        ([[torch.nan]], "fractions"),
        ([[1, 1]], "each of the 1"),
        ([[1], [1, 1]], "not finished"),
    ],
)
def test_a_wrong_row_is_refused(rows, cause):
    loop = ReplayLoop(Finetune())
    list(loop.stages(digit_tasks(1)[0][0]))
    card = Scorecard(loop, 3)
    with pytest.raises(UsageError, match=cause):
        list(map(card.add, rows))


class Heads(LightningModule):
    def __init__(self):
        super().__init__()
        self.heads, self.validated = nn.Linear(64, 4), []

    def forward(self, x, task):
        return self.heads(x).masked_fill(torch.arange(4) // 2 != task[:, None], -torch.inf)

    def training_step(self, batch):
        (x, y), task = batch
        return cross_entropy(self(x, task), y)

    def validation_step(self, batch):
        self.validated += batch[1].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)


@pytest.mark.parametrize("strategy", [Concurrent(), Joint()])
def test_task_labels_and_validation_sets_reach_the_module(strategy):
    module, (train, test) = Heads(), digit_tasks(2)
    loop = ReplayLoop(strategy, with_task=True)
    card = fit_tasks(module, loop, train, test, two_epochs, batch_size=4, validation_sets=test)
    assert card.metrics()["acc"] > 0.9
    assert sorted(module.validated[-48:]) == [0] * 24 + [1] * 24


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"trainer": Trainer(logger=False)}, "lambda stage"),
        ({"trainer": lambda stage: quiet_trainer()}, "needs max_epochs"),
        ({"trainer": lambda: quiet_trainer()}, "lambda stage"),
        ({"test_sets": list(map(DataLoader, digit_tasks(2)[1]))}, "each loader's .dataset"),
        ({"is_right": lambda module, batch: torch.tensor(0.5)}, "one bool for each sample"),
        ({"replay": Concurrent()}, "must be a loop"),
        ({"test_sets": digit_tasks(3)[1]}, "test_sets must be a list"),
        ({"is_right": lambda module, batch: module(batch[0]).argmax(1)}, "one bool for each sample"),
        ({"is_right": lambda module, batch: batch[0].view(-1, 8, 8) > 0, "batch_size": 10}, "reduce it"),
        ({"is_right": lambda module, batch: None}, "one bool for each sample"),
        ({"train_sets": [ChainDataset([])] * 2}, "read it into a list"),
        ({"shuffle": False}, "shuffle=False"),
        ({"sampler": range(4)}, "sampler is refused"),
        ({"generator": torch.Generator()}, "pass seed="),
        ({"collate_fn": list}, "pass collate="),
        ({"num_worker": 1}, "num_workers"),
        ({"replay": ReplayLoop(Concurrent(), OnlineReservoir(4), seed=0), "drop_last": True}, "drop_last"),
        ({"replay": ReplayLoop(GDumb(), model=Digits(), seed=0)}, "another model"),
    ],
)
def test_mistakes_are_refused(change, cause):
    train, test = digit_tasks(2)
    given = {"replay": ReplayLoop(Concurrent()), "train_sets": train, "test_sets": test, "trainer": two_epochs}
    with pytest.raises(UsageError, match=cause):
        fit_tasks(Digits(), **given | change)


def test_a_used_module_and_a_stale_seed_are_refused():
    module, loop = Digits(), ReplayLoop(Concurrent())
    fit_tasks(module, ReplayLoop(Concurrent()), *digit_tasks(1), two_epochs)
    with pytest.raises(UsageError, match="build one for each run"):
        fit_tasks(module, loop, *digit_tasks(1), two_epochs)
    torch.manual_seed(1)
    with pytest.raises(UsageError, match="before the seed was set"):
        fit_tasks(Digits(), loop, *digit_tasks(1), two_epochs)


def test_other_trainer_flags_or_data_sizes_are_not_averaged_as_seeds():
    flags = [{}, {}, {"gradient_clip_val": 0.1}, {"limit_train_batches": 1}, {}]
    for seed, own in enumerate(flags):
        train, test = digit_tasks(1)
        train = [TensorDataset(*train[0][:20])] if seed == 4 else train
        trainer = lambda stage, own=own: quiet_trainer(max_epochs=1, **own)  # noqa: E731
        fit_tasks(Digits(), ReplayLoop(Concurrent(), seed=seed), train, test, trainer, f"runs/{seed}", 8)
    names = [record.variant for record in find_runs([Path("runs")]).records]
    assert names[0] == names[1] and len(set(names)) == 4


@pytest.mark.parametrize(("layer", "sizes"), [(torch.nn.Identity(), [23, 1]), (torch.nn.BatchNorm1d(10), [23])])
def test_batch_norm_gets_no_batch_of_one_sample(layer, sizes):
    seen, module = [], Digits()
    module.layers.append(layer)
    spy = on("on_train_batch_start", lambda module, batch, _: seen.append(len(batch[1])))
    loop, tasks = ReplayLoop(Concurrent()), digit_tasks(1)
    fit_tasks(module, loop, *tasks, lambda stage: quiet_trainer(spy, max_epochs=1), batch_size=23)
    assert seen == sizes


def test_own_model_resumes_after_its_batch_norm_was_synchronised(npz):
    def run(**flags):
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.BatchNorm1d(5), nn.Linear(5, 6))
        synchronise = on("on_fit_start", nn.SyncBatchNorm.convert_sync_batchnorm)
        module = OwnModel(model, learning=Recipe(epochs=2, batch_size=16), seed=0)
        fit(module, tiny_stream(npz), synchronise, RunFolder("run"), **flags)
        assert isinstance(model[2], nn.SyncBatchNorm)

    run(max_steps=8)
    run(ckpt_path="run/last.ckpt")
    assert results("run")["complete"]


class Counting(Callback):
    steps = 0

    def on_train_batch_end(self, *_):
        self.steps += 1


class KeepsOptimizer(Digits):
    def __init__(self, momentum=0.0, decay=False):
        super().__init__()
        self.kept = torch.optim.SGD(self.parameters(), 0.1, momentum)
        self.schedulers = [torch.optim.lr_scheduler.StepLR(self.kept, 5)] if decay else []

    def configure_optimizers(self):
        return [self.kept], self.schedulers


def fit_sharing(*callbacks, module=None, **flags):
    def trainer(stage):
        return quiet_trainer(*callbacks, max_epochs=1, **flags)

    return fit_tasks(module or Digits(), ReplayLoop(Concurrent()), *digit_tasks(2), trainer)


def scaled():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4))


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("EarlyStopping", lambda: fit_sharing(EarlyStopping("loss"))),
        ("ModelCheckpoint", lambda: fit_sharing(ModelCheckpoint("saved"))),
        ("Timer", lambda: fit_sharing(Timer("00:01:00:00"))),
        ("MixedPrecision", lambda: fit_sharing(plugins=[scaled()])),
        (
            "MixedPrecision",
            lambda: fit_sharing(accelerator="auto", strategy=SingleDeviceStrategy(precision_plugin=scaled())),
        ),
        ("SGD", lambda: fit_sharing(module=KeepsOptimizer(momentum=0.9))),
        ("StepLR", lambda: fit_sharing(module=KeepsOptimizer(decay=True))),
    ],
)
def test_an_object_that_carries_state_into_the_next_stage_is_refused(name, run):
    with pytest.raises(UsageError, match=f"{name} carries state"):
        run()


def test_objects_with_no_state_may_be_shared_and_a_changed_callback_is_remarked(recwarn):
    fit_sharing(counting := Counting(), TQDMProgressBar(), module=KeepsOptimizer(), enable_progress_bar=True)
    assert counting.steps == 1 + 2
    assert [str(each.message).split()[0] for each in recwarn if "carries" in str(each.message)] == ["Counting"]


def test_shuffle_may_be_spelled_out():
    first, second = Digits(), Digits()
    second.load_state_dict(first.state_dict())
    for module, options in ((first, {}), (second, {"shuffle": True, "sampler": None})):
        torch.manual_seed(0)
        fit_tasks(module, ReplayLoop(Concurrent()), *digit_tasks(1), two_epochs, batch_size=8, **options)
    assert same_weights(first, second)
