"""`fit_tasks` beside a plain Lightning trainer, and with further tasks and measures."""

import pytest
import torch
from lightning.pytorch import seed_everything
from peft import LoraConfig, get_peft_model
from support import Digits, Killed, digit_tasks, kill_at, quiet_trainer, results, same_weights
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from cl_replay import Concurrent, Finetune, ReplayLoop
from cl_replay.errors import UsageError
from cl_replay.replay import TaskBalanced
from cl_replay.training import fit_tasks


def run(kind, train, test, folder=None, callbacks=(), epochs=2, **options):
    torch.manual_seed(0)
    module, loop = kind(), ReplayLoop(Concurrent(), TaskBalanced(8), seed=0)
    card = fit_tasks(
        module, loop, train, test, lambda _: quiet_trainer(*callbacks, max_epochs=epochs), folder, 10, **options
    )
    return module, card


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_one_task_with_no_replay_is_the_plain_trainer(lora, precision, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "3")  # So that it is put back.
    train, test = digit_tasks(1)

    def start():
        seed_everything(3, verbose=False)
        module = Digits()
        if lora:
            module.layers = get_peft_model(module.layers, LoraConfig(target_modules=["0"]))
        return module

    ours = start()
    fit_tasks(
        ours,
        ReplayLoop(Finetune()),
        train,
        test,
        lambda _: quiet_trainer(max_epochs=3, precision=precision),
        "run",
        10,
    )
    quiet_trainer(max_epochs=3, precision=precision).fit(plain := start(), DataLoader(train[0], 10, shuffle=True))
    assert same_weights(ours, plain) and not same_weights(ours, start())


def test_a_further_task_needs_no_old_training_data_and_a_folder_takes_no_other_change():
    train, test = digit_tasks(3)
    run(Digits, train[:2], test[:2], "run")
    with pytest.raises(UsageError, match="epochs"):
        run(Digits, train[:2], test[:2], "run", epochs=3)
    with pytest.raises(UsageError, match=r"test_sets\[1\]"):
        run(Digits, train[:2], [test[0], train[1]], "run")
    (later, _), (at_once, _) = run(Digits, [None, None, train[2]], test, "run"), run(Digits, train, test, "whole")
    found, expected = ({**results(name), "train_seconds": 0} for name in ("run", "whole"))
    assert same_weights(later, at_once) and found == expected


class Late(Digits):
    """It builds its layers anew at every fit and test, and shifts its batches in a hook."""

    def __init__(self):
        super().__init__()
        del self.layers

    def setup(self, stage):
        self.layers = torch.nn.Linear(64, 10)

    def on_after_batch_transfer(self, batch, _):
        return batch[0].flip(1), batch[1]

    def test_step(self, batch):
        self.log("test_loss", cross_entropy(self(batch[0]), batch[1]))


def test_layers_from_setup_keep_their_weights_and_batches_pass_the_modules_hooks():
    train, test = digit_tasks(2)
    module, card = run(Late, train, test, "run", epochs=15, measure=["accuracy", "test_loss"])
    logits = [module(data.tensors[0].flip(1)).detach() for data in test]
    pairs = list(zip(logits, (data.tensors[1] for data in test), strict=True))
    assert card.matrix[1] == pytest.approx([float((x.argmax(1) == y).double().mean()) for x, y in pairs])
    assert card.matrices["loss"][1] == pytest.approx([float(cross_entropy(x, y)) for x, y in pairs])
    assert min(card.matrix[1]) > 0.6

    with pytest.raises(Killed):
        run(Late, train, test, "broken", [kill_at(50)], epochs=15, measure=["accuracy", "test_loss"])
    assert same_weights(module, run(Late, train, test, "broken", epochs=15, measure=["accuracy", "test_loss"])[0])
