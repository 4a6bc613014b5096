"""What each release stored still opens, and what it computed still comes out. pin_release.py wrote the files."""

import csv
import json
import os
import shutil
from pathlib import Path

import pin_release
import pytest
import torch
import transformers
from pin_release import outcome, sizes_of
from support import ROOT, cli, on, read_records, refused, results

from cl_replay.training import Classifier

pytestmark = [
    pytest.mark.counts_flops,
    pytest.mark.filterwarnings("ignore:a state from inside a stage", "ignore:.*cannot be compared"),
]

RELEASES = FIRST, SECOND, THIRD = [ROOT / "tests/release" / name for name in ("f2d4316", "eca6877", "e87a0d3")]
EXPECTED = {release: json.loads((release / "expected.json").read_text()) for release in RELEASES}
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
each_later_release = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda path: path.name)
# The release miscounted attention and grouped convolutions, and had a note in place of A-GEM's second projection.
CORRECTED = {"pretrained": "train_flops", "ewc": "train_flops", "a-gem": "notes"}


def each_of(kind, releases=RELEASES):
    pairs = [pytest.param(one, name, id=f"{one.name}-{name}") for one in releases for name in EXPECTED[one][kind]]
    return pytest.mark.parametrize(("release", "name"), pairs)


def assert_holds(now, then, where="results"):
    """Fields may have been added since, one class has moved, and the digests of code are made in another way."""
    if isinstance(then, dict):
        if then.get("class_path", "").endswith(".ExtendedStream"):
            then = then | {"class_path": "cl_replay.extension.stream.ExtendedStream"}
        if then.get("standardize", 0) is None and now["standardize"] == "all":
            then = then | {"standardize": "all"}  # What was the default is now spelt out.
        if "first_classes" in then:
            then = then | {"notes": now["notes"]}  # A summary's notes are worded anew.
        for key in then.keys() - {"content", "revision"}:
            assert_holds(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), where
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{where}[{index}]")
    elif isinstance(then, float):
        assert now == pytest.approx(then, rel=1e-5, abs=1e-5), where
    else:
        assert now == then, where


@each_of("resumed")
def test_a_checkpoint_from_inside_a_task_goes_on_to_the_releases_result(release, name):
    if name == "pretrained" and transformers.__version__.startswith("4."):
        pytest.skip("transformers 5 wrote this checkpoint, and names a ViT's layers differently")
    cursor = torch.load(release / f"{name}.ckpt")["cl_replay"]["cursor"]
    assert cursor["task"] > 0 and (cursor["epoch"] > 0 or cursor["stage"] > 0)
    cli("fit", "--ckpt_path", release / f"{name}.ckpt", "--trainer.max_steps=-1", "--run_dir=run")
    assert_holds(
        outcome("run"), {x: y for x, y in EXPECTED[release]["resumed"][name].items() if x != CORRECTED.get(name)}
    )


@each_release
def test_a_fork_point_forks(release):
    cli("fit", "--ckpt_path", release / "task-0.ckpt", pin_release.FORK, "--run_dir=run")
    assert_holds(outcome("run"), EXPECTED[release]["fork"])


@each_of("configs")
def test_a_config_gives_the_releases_numbers(release, name):
    as_it_was = [] if name == "linear" else ["--model.reestimate_batch_norm=false", "--data.standardize=all"]
    cli("fit", *pin_release.CONFIGS[name], *as_it_was, "--run_dir=run")
    assert_holds(outcome("run"), EXPECTED[release]["configs"][name])


@each_release
def test_a_sweep_is_finished_and_reports_the_same(release, capsys):
    shutil.copytree(release / "sweep", "sweep")
    cli("sweep", release / "sweep.yaml", "--output=sweep")
    assert "0 of 4 runs to do" in capsys.readouterr().out
    cli("report", "sweep", "--output=report.csv")
    now, then = (list(csv.reader((folder / "report.csv").read_text().splitlines())) for folder in (Path(), release))

    def rounded(row):
        """SciPy's quantiles differ in their last digits between versions. Later columns come last."""
        return [f"{float(x):.7f}" if "." in x else x for x in row[: len(then[0])]]

    assert [row for row in map(rounded, then) if row not in map(rounded, now)] == []


@each_release
def test_a_finished_run_is_tested_loaded_and_run_again_from_its_config(release, capsys):
    [folder] = (release / "sweep").glob("hybrid-seed1-*")
    then = results(folder)
    cli("test", "--ckpt_path", folder / "last.ckpt")
    assert f"{100 * then['acc']:.2f}" in capsys.readouterr().out
    assert Classifier.load_from_checkpoint(folder / "last.ckpt").metrics()["bwt"] == then["bwt"]
    cli("fit", "--config", folder / "config.yaml", "--run_dir=again")
    assert_holds(outcome("again"), outcome(folder))

    cli("report", folder, "again")
    assert "Hybrid, seed 1: Run more than once" in capsys.readouterr().out


@each_release
def test_a_loops_state_goes_on_as_in_the_release(release):
    loop = pin_release.new_loop()
    loop.load_state_dict(torch.load(release / "loop.pt", weights_only=True))
    assert pin_release.rest_of_loop(loop) == EXPECTED[release]["loop"]


def test_a_loops_state_with_joined_positions_goes_on():
    """The third release stored a memory of more than 20 tasks in this form."""
    state, loop = torch.load(THIRD / "loop.pt", weights_only=True), pin_release.new_loop()
    kept = state["memory"]["kept"]
    state["memory"] |= {"kept": torch.cat(kept), "sizes": list(map(len, kept))}
    loop.load_state_dict(state)
    assert pin_release.rest_of_loop(loop) == EXPECTED[THIRD]["loop"]


def test_a_run_with_a_setting_that_the_release_lacked_is_another_variant(capsys):
    [folder] = (FIRST / "sweep").glob("concurrent-seed0-*")
    cli("fit", "--config", folder / "config.yaml", "--seed_everything=1", "--model.init=xavier", "--run_dir=new")
    cli("report", folder, "new")
    out = capsys.readouterr().out
    assert "Concurrent, init=None" in out and "Concurrent, init=xavier" in out


@each_later_release
def test_an_online_loop_goes_on_inside_its_pass(release):
    loop = pin_release.new_online_loop()
    loop.load_state_dict(torch.load(release / "online-loop.pt", weights_only=True))
    assert pin_release.rest_of_online_loop(loop) == EXPECTED[release]["online loop"]


@each_later_release
def test_a_finished_run_is_extended_and_an_extension_resumes(release):
    cli("fit", "--extend", release / "finished", *pin_release.EXTENSION, "--run_dir=whole")
    resume = [
        "--ckpt_path",
        release / "extension.ckpt",
        "--data.run",
        release / "finished",
        "--trainer.max_steps=-1",
    ]
    cli("fit", *resume, "--run_dir=resumed")
    for folder in ("whole", "resumed"):
        assert_holds(outcome(folder), EXPECTED[release]["extended"])


@each_later_release
def test_a_sweep_with_a_selection_is_finished_and_chooses_the_same(release, capsys):
    shutil.copytree(release / "selecting", "sweep")
    cli("sweep", release / "selecting.yaml", "--output=sweep")
    out = capsys.readouterr().out
    assert "0 of 2 runs to do" in out and "tuning runs to do" not in out
    now, then = (
        json.loads((each / "selection.json").read_text()) for each in (Path("sweep"), release / "selecting")
    )
    for choice in then["choices"]:  # Reports take these from the runs.
        del choice["measure"]
        choice.pop("further_metrics", None)
    assert_holds(now["choices"], then["choices"])


def test_fit_tasks_goes_on_from_its_state():
    shutil.copytree(THIRD / "own-code", ".", dirs_exist_ok=True)
    fits = []
    card, module = pin_release.fit_own_module("fit-tasks", on("on_fit_start", fits.append))
    assert len(fits) == 4, "two of the six stages were done"
    assert_holds({"matrix": card.matrix, "weights": sizes_of(module.state_dict())}, EXPECTED[THIRD]["fit-tasks"])


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="transformers 5 wrote this checkpoint")
def test_train_tasks_goes_on_inside_its_stage():
    shutil.copytree(THIRD / "own-code", ".", dirs_exist_ok=True)
    note = Path("train-tasks/stage-checkpoint.json")
    note.write_text(note.read_text().replace("FOLDER", Path.cwd().as_posix()))
    os.utime("trainer/checkpoint-2/trainer_state.json", ns=(json.loads(note.read_text())["time"],) * 2)
    # Four steps of the stage are left, and a review of four. From the stage's start there would be a ninth.
    card, model = pin_release.train_language_model("train-tasks", killed_at=9)
    then = EXPECTED[THIRD]["train-tasks"]
    assert_holds(sizes_of(model.state_dict()), then["weights"])
    # That release divided each row's 5 predictions by 6, so its first row is kept apart, in a note.
    assert card.matrix == [[None, None], pytest.approx([x * 6 / 5 for x in then["matrix"][1]])]
    assert str(then["matrix"][0][0]) in results("train-tasks")["notes"][-1]


def test_a_checkpoint_that_needs_a_second_file_says_so(capsys):
    alone = shutil.copy(THIRD / "sidecar.ckpt", "alone.ckpt")
    assert ".data beside it" in refused(capsys, "fit", "--ckpt_path", alone)


def test_a_tables_run_is_extended():
    pin_release.write_tables()
    cli("fit", "--extend", THIRD / "table", "--data.source=february.csv", "--wandb=false", "--run_dir=next")
    assert_holds(outcome("next"), EXPECTED[THIRD]["table"])


def test_a_run_goes_on_in_its_wandb_run():
    shutil.copytree(THIRD / "table", "run")
    pin_release.write_tables()
    cli("fit", "--ckpt_path=run/last.ckpt", "--data.source=january.csv", "--wandb_args.project=another")
    [log] = Path("run/wandb").glob("*run-2*/*.wandb")
    run = next(record.run for record in read_records(log) if record.HasField("run"))
    assert (run.run_id, run.project) == ((THIRD / "table/wandb-id").read_text(), "pinned")
