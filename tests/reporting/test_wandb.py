"""The real client, offline."""

import json
from pathlib import Path

import psutil
import pytest
import wandb
from support import as_dict, cli, read_records, refused, results
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from cl_replay.reporting.workspace import build_workspace


@pytest.fixture(autouse=True)
def private_wandb(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    yield
    wandb.teardown()


def sent(folder, kind):
    files = sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))
    return [getattr(record, kind) for file in files for record in read_records(file) if record.HasField(kind)]


def test_one_run_across_a_resume_holds_the_values_of_results_json(config):
    flags = ["--wandb", "--wandb_args.group=mine", "--trainer.log_every_n_steps=2"]
    cli("fit", "--config", config, "--run_dir=run", *flags, "--trainer.max_steps=11", "--model.learning.lr=0.003")
    cli("fit", "--ckpt_path=run/last.ckpt", "--trainer.max_steps=-1")
    found, runs = results("run"), sent("run", "run")

    assert len(runs) == 2
    assert {(run.run_id, run.run_group, run.project) for run in runs} == {(runs[0].run_id, "mine", "cl-replay")}
    assert as_dict(runs[0].config.update)["model"]["init_args"]["learning"]["lr"] == 0.003
    history = [as_dict(record.item) for record in sent("run", "history")]
    by_task = {row["task"]: row for row in history if "task" in row}
    for task, row in enumerate(found["matrix"]):
        assert [by_task[task].get(f"accuracy/task_{i}") for i in range(3)] == row
    summary = as_dict(item for record in sent("run", "summary") for item in record.update)
    for name in ("acc", "bwt", "bwt_final", "forgetting"):
        assert by_task[2][name] == summary[name] == found[name]
    assert {row["trainer/global_step"] for row in history if "train/loss" in row} == set(range(2, 27, 2))
    axes = {metric.name or metric.glob_name: metric.step_metric for metric in sent("run", "metric")}
    assert (axes["acc"], axes["bwt"], axes["accuracy/*"], axes["train/*"]) == ("task",) * 3 + (
        "trainer/global_step",
    )

    def table(name):
        return json.loads(max(Path("run").glob(f"wandb/offline*/files/media/table/{name}*")).read_text())["data"]

    assert [row[1:] for row in table("matrix")] == found["matrix"]
    assert [row[1] for row in table("plans")][:2] == ["[new]", "[new] [0]"]

    panels = [panel for section in build_workspace("me", "project", tasks=3).sections for panel in section.panels]
    plotted = [(str(panel.x), str(*panel.y)) for panel in panels if getattr(panel, "y", None)]
    assert {("task", "acc"), ("task", "bwt")} <= set(plotted)
    for x, y in plotted:
        assert any(x in row and y in row for row in history)


def test_with_no_login_it_goes_offline(config, capsys, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setattr(
        wandb, "init", lambda init=wandb.init, **options: options["mode"] == "offline" and init(**options)
    )
    cli("fit", "--config", config, "--run_dir=run", "--wandb")
    assert "W&B has no login. To upload this run later: wandb sync" in capsys.readouterr().err
    assert len(sent("run", "run")) == 1
    assert "wandb login" in refused(capsys, "workspace", "--entity=me")


def test_an_unreachable_server_falls_back_to_offline_even_if_the_service_will_not_end(config, capsys, monkeypatch):
    def init(real=wandb.init, **options):
        if options.get("mode") != "offline":
            [service] = [each for each in psutil.Process().children() if each.name() == "wandb-core"]
            service.suspend()
            raise wandb.errors.CommError("timed out")
        return real(**options)

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setattr(wandb, "init", init)
    monkeypatch.setattr("cl_replay.reporting.wandb_log.TEARDOWN_SECONDS", 0.2)
    cli("fit", "--config", config, "--run_dir=run", "--wandb")
    assert "cannot be reached (timed out)" in capsys.readouterr().err
    assert any("acc" in as_dict(record.item) for record in sent("run", "history"))


@pytest.mark.parametrize(("owner", "name"), [(wandb, "init"), (wandb.Run, "log"), (wandb, "Table")])
def test_trouble_with_wandb_never_costs_a_run(config, capsys, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: 1 / 0)
    cli("fit", "--config", config, "--run_dir=run", "--wandb")
    assert capsys.readouterr().err.count("W&B failed") == 1
    assert results("run")["complete"]


def test_the_workspace_survives_the_librarys_own_serialisation(capsys):
    view = build_workspace("me", "project", tasks=2)
    stored = view._to_model().spec.model_dump_json(by_alias=True)
    again = type(view)._from_model(view._to_model())
    assert [len(section.panels) for section in again.sections] == [4, 4, 2, 2, 4]
    assert '"xAxis":"task"' in stored
    assert [key.name for key in again.runset_settings.groupby] == ["Group"]
    cli("workspace", "--entity=me", "--linear", "--dry_run")
    assert "After each task: Generalization error G, Forgetting F" in capsys.readouterr().out


def test_tensorboard(config):
    logger = ["--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=board"]
    cli("fit", "--config", config, "--run_dir=run", *logger)
    events = EventAccumulator("board/lightning_logs/version_0").Reload()
    assert events.Scalars("acc")[-1].value == pytest.approx(results("run")["acc"])


def test_each_readout_is_logged(config):
    cli("fit", "--config", config, "--run_dir=run", "--wandb", "--model.readout=[Head, NearestMean]")
    last = [row for row in (as_dict(record.item) for record in sent("run", "history")) if "acc" in row][-1]
    assert last["NearestMean/acc"] == results("run")["readouts"]["NearestMean"]["acc"]
    assert last["acc"] == results("run")["acc"]


def test_the_records_stay_with_their_run_when_the_process_has_changed_its_folder(config, monkeypatch):
    wandb.init().finish()  # This starts W&B's service, which keeps the present folder.
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    cli("fit", "--config", config, "--run_dir=run", "--wandb")
    assert len(sent("run", "run")) == 1
