"""Methods that we do not ship get resume, DDP and honest counts with no code of their own."""

import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import (
    LOOPBACK,
    ROOT,
    Killed,
    TinyNet,
    cli,
    dump,
    fit,
    kill_at,
    on,
    outcome,
    results,
    run_python,
    same_weights,
    tiny_model,
    tiny_stream,
)
from torch.nn.functional import cross_entropy

from cl_replay import BalancedReview, Concurrent, Finetune, GDumb, Hybrid, ReviewForgotten, Sequential, replay
from cl_replay.errors import UsageError
from cl_replay.models import Cosine, Linear
from cl_replay.training import RunFolder

EXAMPLES = ROOT / "docs" / "examples"
FLAGS = ["--model.buffer=hard_replay.Hardest", "--model.buffer.samples=5"]
FLAGS += ["--model.objective=hard_replay.WeighByLoss"]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def test_the_manual_shows_the_example_whole():
    code = (EXAMPLES / "hard_replay.py").read_text()
    assert len(code.splitlines()) <= 30
    assert code in (ROOT / "docs" / "write-a-method.md").read_text()


PAGE = (ROOT / "docs" / "write-a-method.md").read_text()
COMMANDS = [shlex.split(text.replace("\\\n", "")) for text in re.findall(r"```sh\n(.*?)```", PAGE, re.S)]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[5])
def test_every_example_of_the_manual_trains(command, monkeypatch, tmp_path):
    (tmp_path / "my_method.py").write_text("\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_method", raising=False)
    quick = ["--model.backbone=MLP", "--model.learning.epochs=2", "--model.review.epochs=1", "--run_dir=run"]
    cli(*command[1:4], *quick, *command[4:])
    assert results("run")["acc"] > 0.6


def test_the_example_keeps_the_hardest_samples_and_records_their_loss(npz):
    from hard_replay import Hardest, WeighByLoss

    stream, losses, checked = tiny_stream(npz), [], []

    def check(module, batch, _):
        if module.cursor.task != 1:
            return
        if not losses:
            with torch.no_grad():
                losses.append(cross_entropy(module.eval()(stream.train.x[:40]), stream.labels(0), reduction="none"))
            module.train()
        for x, value in zip(batch.x[batch.replayed], batch.columns["difficulty"][batch.replayed], strict=True):
            [row] = (stream.train.x == x).flatten(1).all(1).nonzero()
            checked.append(float(value - losses[0][row]))

    model = tiny_model(Concurrent(), buffer=Hardest(5), objective=WeighByLoss())
    fit(model, stream, on("on_train_batch_start", check))
    assert model.memory.kept[0].tolist() == losses[0].topk(5).indices.tolist()
    assert checked == pytest.approx([0] * 10, abs=1e-6)


def test_the_example_resumes_exactly(config):
    cli("fit", "--config", config, *FLAGS, "--run_dir=whole")
    cli("fit", "--config", config, *FLAGS, "--run_dir=broken", "--trainer.max_steps=11")
    assert not results("broken")["complete"]
    cli("fit", "--ckpt_path=broken/last.ckpt", "--trainer.max_steps=-1")
    assert outcome("broken") == outcome("whole")


@pytest.mark.slow
def test_the_example_and_the_built_in_parts_give_one_processs_weights_under_ddp(config):
    flags = ["fit", "--config", config, *FLAGS, "--model.backbone.batch_norm=false", "--data.scenario=class"]
    flags += ["--model.objective+=FeatureDistillation", "--model.update=[AGEM, WeightAverage]"]
    flags += ["--model.readout=[NearestMean, Head]", "--model.replay=BalancedReview"]
    env = {**LOOPBACK, "PYTHONPATH": f"{ROOT / 'tests'}:{EXAMPLES}"}
    run_python("-m", "cl_replay", *flags, "--trainer.devices=2", "--run_dir=two", *dump("two"), env=env)
    cli(*flags, "--run_dir=one", *dump("one"))
    one, first, second = (torch.load(f"{name}.pt") for name in ("one-0", "two-0", "two-1"))
    assert same_weights(first["weights"], second["weights"])
    torch.testing.assert_close([first["weights"], first["kept"]], [one["weights"], one["kept"]], atol=1e-5, rtol=0)
    for field in ("readouts", "samples_trained"):
        assert results("two")[field] == results("one")[field]


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [
        ["--model.objective=[BiC, EWC, SI]"],
        ["--model.objective=WA"],
        ["--model.objective=LUCIR", "--model.head=Cosine"],
        ["--model.objective=[Mixup, CLSER]"],
    ],
)
def test_the_methods_that_use_the_seams_give_one_processs_weights_under_ddp(config, own):
    flags = ["fit", "--config", config, *own, "--model.backbone.batch_norm=false", "--data.scenario=class"]
    flags += ["--model.replay=BalancedReview", "--model.learning.lr=0.005", "--trainer.precision=64-true"]
    run_python("-m", "cl_replay", *flags, "--trainer.devices=2", "--run_dir=two", *dump("two"), env=LOOPBACK)
    cli(*flags, "--run_dir=one", *dump("one"))
    one, first, second = (torch.load(f"{name}.pt")["weights"] for name in ("one-0", "two-0", "two-1"))
    assert same_weights(first, second)
    torch.testing.assert_close(first, one, atol=1e-5, rtol=0)
    assert results("two")["matrix"] == results("one")["matrix"]


class Rehearse(replay.Penalty):
    """Draws its own samples, and remembers something between steps."""

    def penalty(self, batch):
        step = batch.step
        if not step.memory_size:
            return 0.0
        step.state["steps"] = step.state.get("steps", torch.zeros(())) + 1
        drawn = step.outputs(step.draw(3))
        return cross_entropy(drawn.logits, drawn.y) / step.state["steps"]


def test_rows_that_a_method_draws_are_counted(npz):
    model = fit(tiny_model(Finetune(), objective=Rehearse()), tiny_stream(npz))
    assert model.history.samples_trained == 3 * 2 * 40 + 2 * 6 * 3


OF_NEW_CLASSES = replay.WA(), replay.BiC(), replay.LUCIR()


def random_settings(rng, seed):
    def some(*parts):
        return rng.sample(parts, rng.randint(1, 2))

    inner = rng.choice([Concurrent(), Sequential(), Finetune(), GDumb(), Hybrid(threshold=1.0, max_reviews=1)])
    if seed % 3 == 0:
        inner = ReviewForgotten(checks=2, drop=0.0)
    buffers = [replay.PerClass(3), replay.Reservoir(15), replay.ClassBalanced(14), replay.Herding(14)]
    buffers += [replay.OnlineReservoir(14), replay.OnlineClassBalanced(14)] * 2
    penalties = replay.Distillation(), replay.LiveDistillation(), replay.FeatureDistillation(), Rehearse()
    penalties += replay.EWC(1), replay.EWC(1, 0.5, "empirical"), replay.SI(), replay.CLSER(0.1)
    penalties += (replay.DynamicExpansion(),)
    wholes = replay.CrossEntropy(), replay.DERPlusPlus(), replay.ERACE(), replay.Mixup(), *OF_NEW_CLASSES
    # Each seed has one for certain, so that all are covered.
    every = [*wholes, *penalties]
    objective = [every[seed % len(every)], *rng.sample(every, rng.randint(0, 1))]
    return {
        "head": Cosine() if any(isinstance(x, replay.LUCIR) for x in objective) or rng.random() < 0.2 else Linear(),
        "replay": rng.choice([inner, BalancedReview(inner)]),
        "buffer": rng.choice(buffers),
        "objective": objective,
        "update": rng.choice([None, some(replay.AGEM(5), replay.WeightAverage(0.8))]),
        "readout": some(replay.Head(), replay.NearestMean()),
        "retrieval": rng.choice([None, None, replay.Uniform(4, steps=2), replay.MIR(3, loss="sum", candidates=6)]),
        "evaluate_every": rng.choice([None, 4]),
        "learning": {"mixing": rng.choice(["union", "share"]), "keep_optimizer_state": rng.random() < 0.5},
        "reestimate_batch_norm": rng.random() < 0.3,
        "evaluate": rng.choice(["task", "stage"]),
        "backbone": TinyNet(dropout=0.1),
    }


@pytest.mark.parametrize("seed", [*range(16), *(pytest.param(n, marks=pytest.mark.slow) for n in range(16, 36))])
def test_any_combination_of_parts_resumes_exactly(npz, seed):
    rng = random.Random(seed)

    def run(*callbacks, **flags):
        return fit(tiny_model(**settings), tiny_stream(npz, scenario=scenario, augment=True), *callbacks, **flags)

    while True:
        settings, scenario = random_settings(rng, seed), rng.choice(["task", "class", "domain"])
        shutil.rmtree("whole", ignore_errors=True)
        try:
            whole = run(RunFolder("whole"))
            break
        except UsageError as error:
            assert not Path("whole/last.ckpt").exists(), error  # Only a refusal before training is drawn again.
    checkpoint = None
    for step in sorted(rng.sample(range(whole.global_step), 3)):
        with pytest.raises(Killed):
            run(RunFolder("broken"), kill_at(step), ckpt_path=checkpoint)
        checkpoint = "broken/last.ckpt"
    run(RunFolder(), ckpt_path=checkpoint)
    assert outcome("broken") == outcome("whole")


def test_a_part_that_is_a_penalty_and_an_update_has_one_state(npz):
    counts = []

    class Both(replay.Penalty, replay.Update):
        def after_step(self, step):
            step.state["steps"] = step.state.get("steps", torch.zeros(())) + 1

        def penalty(self, batch):
            counts.append(int(batch.step.state.get("steps", 0)))
            return 0.0

    for settings in ({"objective": Both()}, {"update": Both()}, {"objective": Both(), "update": Both()}):
        counts.clear()
        model = fit(tiny_model(**settings), tiny_stream(npz))
        assert counts == list(range(model.global_step))


def test_an_update_with_a_misspelt_hook_is_refused():
    class Typo(replay.Update):
        def gradients(self, step): ...

    with pytest.raises(UsageError, match="Typo does nothing"):
        tiny_model(update=Typo())
