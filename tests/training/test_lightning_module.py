"""What a Lightning user expects of the modules: validate, test, predict, hparams, and callbacks that monitor."""

import copy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger
from support import cli, fit, on, outcome, quiet_trainer, refused, results, same_weights, tiny_model, tiny_stream
from torch.nn.functional import cross_entropy

from cl_replay import Concurrent, GDumb
from cl_replay.data import RegressionStream
from cl_replay.errors import UsageError
from cl_replay.training import Classifier, Regressor, RunFolder


def validated(npz, **settings):
    return tiny_stream(npz, validation=0.25, **settings)


def test_validate_test_and_predict_agree_with_the_run(npz):
    model = fit(tiny_model(metrics=["macro_f1"]), stream := validated(npz), RunFolder("run")).eval()
    logits = [model(x, task) for task, (x, _) in enumerate(stream.test)]
    loss = sum(cross_entropy(own, y % 2) for own, (_, y) in zip(logits, stream.test, strict=True)) / 3

    [found] = model.trainer.validate(model, datamodule=stream, verbose=False)
    assert found["acc"] == found["val/acc"] == pytest.approx(results("run")["acc"])
    assert found["val/macro_f1"] == pytest.approx(results("run")["macro_f1"])
    assert found["val/loss"] == pytest.approx(loss.item())

    saved = {"datamodule": validated(npz), "ckpt_path": "run/last.ckpt"}
    assert quiet_trainer().validate(tiny_model(metrics=["macro_f1"]), **saved, verbose=False) == [found]
    assert quiet_trainer().test(tiny_model(), **saved, verbose=False)[0]["val/acc"] == found["acc"]
    torch.testing.assert_close(quiet_trainer().predict(tiny_model(), **saved), logits)
    torch.testing.assert_close(quiet_trainer().predict(model, iter([(stream.test[1].x, 1)])), logits[1:2])


def test_after_a_fit_on_cached_features_predict_scores_the_raw_samples(npz):
    model = fit(tiny_model(Concurrent(), freeze_backbone=True), stream := tiny_stream(npz)).eval()
    expected = [model(x, task) for task, (x, _) in enumerate(stream.test)]
    torch.testing.assert_close(quiet_trainer().predict(model), expected)


def test_the_regressor_is_validated_too():
    model = fit(Regressor(seed=0), stream := RegressionStream(seed=0))
    [found] = quiet_trainer().validate(model, datamodule=stream, verbose=False)
    assert found["val/generalization"] == pytest.approx(model.metrics()["generalization"])


def test_a_test_on_a_part_of_the_batches_is_refused(npz):
    model = fit(tiny_model(), stream := tiny_stream(npz))
    with pytest.raises(UsageError, match="limit_test_batches"):
        quiet_trainer(limit_test_batches=1).test(model, datamodule=stream)


def test_validation_batch_hooks_see_every_sample_of_the_tasks_so_far(npz):
    seen = []
    note = on("on_validation_batch_end", lambda module, loss, batch, *_: seen.append((batch.task, len(batch.y))))
    fit(tiny_model(), tiny_stream(npz), note)
    assert seen == [(task, 14) for learned in range(3) for task in range(learned + 1)]


def test_hparams_hold_the_settings_and_reach_a_logger(npz):
    model = tiny_model(learning={"lr": 0.25})
    assert model.hparams.learning["init_args"]["lr"] == 0.25 and model.hparams.seed == 0
    logger, bar = CSVLogger("logs"), TQDMProgressBar()
    fit(model, tiny_stream(npz), LearningRateMonitor(), bar, logger=logger, enable_progress_bar=True)
    assert "lr: 0.25" in Path(logger.log_dir, "hparams.yaml").read_text()


def test_asking_for_loaders_changes_nothing(npz):
    def ask(module, *_):
        list(module.train_dataloader()), list(module.val_dataloader())

    asking = [on(hook, ask) for hook in ("on_train_start", "on_train_epoch_end", "on_validation_end")]
    fit(tiny_model(), tiny_stream(npz), RunFolder("asked"), *asking)
    fit(tiny_model(), tiny_stream(npz), RunFolder("plain"))
    assert outcome("asked") == outcome("plain")


def test_a_module_can_be_copied_while_it_trains(npz):
    copies = []
    model = fit(tiny_model(), tiny_stream(npz), on("on_validation_end", lambda x: copies.append(copy.deepcopy(x))))
    assert same_weights(copies[-1], model) and not same_weights(copies[0], model)


def test_an_optimizer_that_the_results_would_not_record_is_refused():
    class Mine(Classifier):
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    with pytest.raises(UsageError, match=r"model\.learning\.optimizer"):
        Mine()


def test_validating_after_every_epoch_leaves_the_run_as_it_is(npz):
    heard = []
    hear = on("on_validation_end", lambda module: heard.append(float(module.trainer.callback_metrics["acc"])))
    model, plain = fit(tiny_model(evaluate="epoch"), validated(npz), hear), fit(tiny_model(), validated(npz))
    assert len(heard) == 10 + 3, "ten epochs, and each task's row"
    assert same_weights(model, plain) and model.history.matrix == plain.history.matrix


class Scores(Callback):
    """Logs a score that is best in the epoch `task + 1` of each stage, and far lower in each later task."""

    def __init__(self):
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append((module.cursor.task, module.cursor.stage))
        self.score = -100.0 * module.cursor.task - abs(module.cursor.epoch - module.cursor.task)

    def on_validation_epoch_end(self, trainer, module):
        module.log("score", getattr(self, "score", -1000.0))


def stopping_early(npz, *callbacks, **flags):
    learning = {"epochs": 9, "keep_optimizer_state": True}
    model = tiny_model(evaluate="epoch", learning=learning, review={"epochs": 9})
    stop = EarlyStopping("score", mode="max", patience=2)
    return fit(model, validated(npz), scores := Scores(), stop, *callbacks, **flags), scores.epochs


def test_early_stopping_ends_each_stage_and_starts_afresh_in_the_next(npz):
    model, epochs = stopping_early(npz)
    assert model.finished
    assert epochs == 3 * [(0, 0)] + 4 * [(1, 0)] + 4 * [(1, 1)] + 5 * [(2, 0)] + 5 * [(2, 1)]


@pytest.mark.parametrize("step", [4, 6, 15])
def test_a_run_that_stops_early_resumes_exactly(npz, step):
    stopping_early(npz, RunFolder("whole"))
    stopping_early(npz, RunFolder("run"), max_steps=step)
    stopping_early(npz, RunFolder(), ckpt_path="run/last.ckpt")
    assert outcome("run") == outcome("whole")


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`", "ignore:Checkpoint directory")
def test_a_checkpoint_from_the_validation_that_stops_a_stage_resumes(npz):
    whole, _ = stopping_early(npz, ModelCheckpoint("all", "{epoch}", monitor="score", save_top_k=-1))
    resumed, epochs = stopping_early(npz, ckpt_path="all/epoch=2.ckpt")
    assert epochs[0] == (1, 0) and same_weights(resumed, whole)


def test_the_best_checkpoint_is_chosen_within_each_task(npz):
    best = ModelCheckpoint("best", "{epoch}", monitor="score", mode="max")
    fit(tiny_model(Concurrent(), {"epochs": 4}, evaluate="epoch"), validated(npz), Scores(), best)
    assert sorted(path.stem for path in Path("best").iterdir()) == ["epoch=0", "epoch=10", "epoch=5"]
    assert best.best_model_path.endswith("epoch=10.ckpt")


def test_a_checkpoint_at_a_tasks_end_holds_the_weights_that_were_measured(npz):
    model = fit(tiny_model(GDumb()), tiny_stream(npz), ModelCheckpoint("all", "{epoch}", save_top_k=-1))
    [found] = quiet_trainer().test(tiny_model(GDumb()), tiny_stream(npz), "all/epoch=3.ckpt", verbose=False)
    assert [found[f"test/accuracy/task_{task}"] for task in (0, 1)] == pytest.approx(model.history.matrix[1][:2])


@pytest.mark.parametrize(
    ("callback", "settings", "validation", "named"),
    [
        (ModelCheckpoint(monitor="acc"), {}, 0, "data.validation"),
        (EarlyStopping("val/loss"), {"evaluate": "epoch"}, 0, "data.validation"),
        (type("Pruner", (Callback,), {"monitor": "bwt"})(), {}, 0, "data.validation"),
        (EarlyStopping("acc"), {}, 0.25, "model.evaluate"),
        (ModelCheckpoint(monitor="acc"), {"evaluate": "never"}, 0.25, "model.evaluate"),
    ],
)
def test_a_monitor_that_cannot_be_honoured_is_refused_before_training(npz, callback, settings, validation, named):
    with pytest.raises(UsageError, match=named):
        fit(tiny_model(**settings), tiny_stream(npz, validation=validation), callback, RunFolder("run"))
    assert not Path("run").exists()


def test_the_test_set_chooses_when_it_is_named(npz):
    model = fit(tiny_model(), tiny_stream(npz), best := ModelCheckpoint(monitor="test/acc", mode="max"))
    assert best.best_model_score == pytest.approx(model.metrics()["acc"])


def test_a_wandb_sweep_must_say_what_it_chooses_by(config, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "search")
    assert "data.validation" in refused(capsys, "fit", "--config", config)
    cli("fit", "--config", config, "--data.validation=0", "--run_dir=run")
    assert results("run")["evaluated_on"] == "test"


def test_test_with_no_model_takes_the_runs_last_checkpoint_and_calls_validation_rows_so(npz):
    stream, trainer = tiny_stream(npz, scenario="class", validation=0.3), quiet_trainer(RunFolder("run"))
    trainer.fit(model := tiny_model(), datamodule=stream)
    [found] = trainer.test(datamodule=stream, ckpt_path="best", verbose=False)
    assert found["val/acc"] == pytest.approx(model.metrics()["acc"]) and "test/acc" not in found
    x = stream.test[0].x
    assert torch.equal(
        torch.cat(trainer.predict(model, torch.utils.data.DataLoader(x, batch_size=99))), model.eval()(x)
    )
