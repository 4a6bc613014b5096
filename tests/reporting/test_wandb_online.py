"""The real client, against a stand-in server."""

import json
import os
import sys
from pathlib import Path

import pytest
import wandb
from support import ROOT, as_dict, cli, read_records, results, run_python
from wandb_server import KEY, Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    wandb.teardown()
    before, server = dict(os.environ), Server()
    for name in [name for name in os.environ if name.startswith("WANDB_") or name == "NETRC"]:
        del os.environ[name]
    os.environ.update({name: str(tmp_path) for name in ("HOME", "USERPROFILE")})
    os.environ.update({f"WANDB_{name}_DIR": str(tmp_path / name) for name in ("CONFIG", "CACHE", "DATA")})
    os.environ.update(WANDB_BASE_URL=server.url, WANDB_ERROR_REPORTING="false", NO_PROXY="127.0.0.1")
    yield server
    server.close()
    wandb.teardown()
    os.environ.clear()  # The client sets variables too.
    os.environ.update(before)


def log_in(server, kind="key"):
    if kind == "key":
        os.environ["WANDB_API_KEY"] = KEY
    elif kind == "identity token":
        Path("token").write_text("a.b.c")
        os.environ["WANDB_IDENTITY_TOKEN_FILE"] = str(Path("token").absolute())
        os.environ["WANDB_CREDENTIALS_FILE"] = str(Path("credentials.json").absolute())
    else:
        file = Path(kind.split()[-1])
        file.write_text(f"machine {server.url.removeprefix('http://')}\n  login user\n  password {KEY}\n")
        file.chmod(0o640 if kind.startswith("group") else 0o600)


def assert_holds(run, found):
    by_task = {row["task"]: row for row in run.history if "task" in row}
    for task, row in enumerate(found["matrix"]):
        assert [by_task[task].get(f"accuracy/task_{i}") for i in range(len(row))] == row
    for name in ("acc", "bwt", "bwt_final", "forgetting", "samples_trained", "complete", "device_name"):
        assert run.summary[name] == found[name]


@pytest.mark.parametrize("kind", ["key", ".netrc", "_netrc", "group-readable .netrc", "identity token"])
def test_each_login_gives_one_run_across_a_resume(server, config, capsys, kind):
    log_in(server, kind)
    cli("fit", "--config", config, "--run_dir=run", "--wandb", "--trainer.max_steps=11")
    wandb.teardown()
    cli("fit", "--ckpt_path=run/last.ckpt", "--trainer.max_steps=-1")
    [(name, run)] = server.runs.items()
    assert capsys.readouterr().err.count(f"W&B: {server.url}/team/cl-replay/runs/{name}") == 2
    assert_holds(run, results("run"))
    assert run.history[0]["train/epoch_loss"] and run.exit_codes == [0, 0]


def test_ones_own_id_and_name_and_an_artifact(server, config):
    log_in(server)
    os.environ.update(WANDB_RUN_ID="mine", WANDB_NAME="My run")
    flags = ["--wandb", "--wandb_artifact", f"--wandb_args.job_type={'j' * 70}"]
    cli("fit", "--config", config, "--run_dir=run", *flags)
    fields = server.runs["mine"].fields
    assert (fields["displayName"], fields["jobType"]) == ("My run", "j" * 64) and server.committed
    for name in ("results.json", "config.yaml", "last.ckpt"):
        assert server.uploads[f"artifact/{name}"] == Path("run", name).read_bytes()
    wandb.teardown()
    cli("fit", "--config", config, "--run_dir=other", "--wandb", "--wandb_args.id=given")
    assert list(server.runs) == ["mine", "given"]


@pytest.mark.slow
@pytest.mark.parametrize(("when", "said"), [("start", "W&B cannot be reached"), ("later", "has not finished")])
def test_a_server_that_stops_answering_costs_nothing(server, config, when, said):
    log_in(server)
    server.hangs = lambda: when == "start" or Path("run/last.ckpt").exists()
    short = "START_SECONDS" if when == "start" else "FINISH_SECONDS"
    script = f"import cl_replay.reporting.wandb_log as w, cl_replay.cli.main as m; w.{short} = 3; m.main()"
    _, err = run_python("-c", script, "fit", "--config", config, "--run_dir=run", "--wandb")
    assert said in err and "wandb sync" in err and "Traceback" not in err
    assert results("run")["complete"]
    records = [record for log in Path("run").glob("wandb/*run-2*/*.wandb") for record in read_records(log)]
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    assert [row["acc"] for row in rows if "acc" in row][-1] == results("run")["acc"]


@pytest.mark.slow
def test_the_shipped_sweep_under_an_agent_and_a_resume_outside_it(server):
    log_in(server)
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    run_python("-m", "wandb", "sweep", ROOT / "docs" / "examples" / "wandb_sweep.yaml")
    drawn = {"model.learning.lr": 0.02, "model.replay": "Concurrent", "trainer.gradient_clip_val": None}
    server.due = [drawn | {"model.backbone": "MLP", "trainer.max_steps": 40}]
    run_python("-m", "wandb", "agent", "--count=1", "team/cl-replay/sweep")
    [folder] = Path("runs").iterdir()
    assert not results(folder)["complete"]
    cli("fit", f"--ckpt_path={folder}/last.ckpt", "--trainer.max_steps=-1")
    [(name, run)] = server.runs.items()
    assert (name, run.fields["sweep"], results(folder)["evaluated_on"]) == ("trial0", "sweep", "validation")
    assert json.loads(run.fields["config"])["model"]["value"]["init_args"]["learning"]["lr"] == 0.02
    assert_holds(run, results(folder))
