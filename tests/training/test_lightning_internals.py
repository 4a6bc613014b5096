"""Each of Lightning's insides that we use still does what we rely on."""

import pytest
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from support import on, quiet_trainer

from cl_replay.training.trainer import lightning_internals as internals

pytestmark = pytest.mark.filterwarnings("ignore:.*does not have many workers")
TWO_EPOCHS = {"max_epochs": 2, "limit_train_batches": 2, "limit_val_batches": 1, "num_sanity_val_steps": 0}


class Constant(BoringModel):
    def on_validation_epoch_end(self):
        self.log("score", 1.0)


def test_validation_runs_between_epochs():
    heard = []
    again = on("on_train_epoch_end", lambda module: internals.run_validation(module.trainer))
    quiet_trainer(again, on("on_validation_batch_end", lambda *_: heard.append(1)), **TWO_EPOCHS).fit(Constant())
    assert len(heard) == 4


def test_monitors_have_acted_before_the_epoch_ends():
    stop, best, seen = EarlyStopping("score", patience=1), ModelCheckpoint(monitor="score"), []
    for callback in (stop, best):
        internals.act_after_validation(callback)
    look = on("on_train_epoch_end", lambda module: seen.append((module.trainer.should_stop, best.best_model_score)))
    quiet_trainer(stop, best, look, **TWO_EPOCHS).fit(Constant())
    assert seen == [(False, 1), (True, 1)]


def test_a_loader_is_asked_for_again_after_training_starts():
    model, asked = BoringModel(), []
    model.train_dataloader = lambda: asked.append("loader") or BoringModel().train_dataloader()
    trainer = quiet_trainer(on("on_train_start", lambda _: asked.append("start")), **TWO_EPOCHS)
    trainer.reload_dataloaders_every_n_epochs = internals.ALWAYS
    trainer.fit(model)
    assert asked == ["loader", "start", "loader", "loader"]


def test_ddp_that_launches_scripts_is_told_from_ddp_that_spawns():
    assert [internals.launches_scripts(DDPStrategy(start_method=x)) for x in ("popen", "spawn")] == [True, False]


def test_ddp_is_told_of_unused_parameters(monkeypatch):
    trainer = Trainer(accelerator="cpu", strategy="ddp", devices=1)
    internals.allow_unused_parameters(trainer)
    monkeypatch.setattr("lightning.pytorch.strategies.ddp.DistributedDataParallel", dict)
    assert trainer.strategy._setup_model(torch.nn.Linear(1, 1))["find_unused_parameters"]


def test_a_trainer_logs_on_from_the_steps_of_another():
    first, second = quiet_trainer(**TWO_EPOCHS), quiet_trainer(**TWO_EPOCHS)
    first.fit(BoringModel())
    internals.continue_logged_steps(second, first)
    second.fit(BoringModel())
    assert (internals.logged_steps(first), internals.logged_steps(second), second.global_step) == (4, 8, 4)
