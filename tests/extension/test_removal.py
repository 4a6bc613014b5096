"""Dropping rows and classes in an extension."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    cli,
    customers,
    delivery,
    fit,
    read_rows,
    refused,
    results,
    saved_classes,
    tiny_model,
    tiny_stream,
    write_rows,
    write_tree,
)

from cl_replay import Concurrent
from cl_replay.replay import (
    WA,
    BalancedSoftmax,
    DERPlusPlus,
    Distillation,
    LiveDistillation,
    NearestMean,
    OnlineReservoir,
)
from cl_replay.training import Classifier, RunFolder, extend

QUICK = ["--config=table", "--model.learning.epochs=1", "--data.label=outcome", "--data.ignore=[date]"]


def memory(folder):
    return torch.load(f"{folder}/memory.pt", weights_only=True)


def test_an_id_removes_all_of_its_rows_and_no_other(capsys):
    rows = [row | {"customer": f"c{number % 10}"} for number, row in enumerate(customers(60))]
    write_rows("rows/train.csv", rows), write_rows("rows/test.csv", customers(10, 1))
    cli("fit", *QUICK, "--data.source=rows", "--data.id=customer", "--run_dir=old")
    write_rows("requests.csv", [{"Customer": name} for name in ("c3", " c7", "nobody", "c1-0")])
    assert "that requests.csv removes" in refused(
        capsys, "fit", "--extend=old", "--data.remove=requests.csv", "--data.source=rows"
    )
    cli("fit", "--extend=old", "--data.remove=requests.csv", "--run_dir=clean")
    stays = [row["customer"] not in ("c3", "c7") for row in rows]
    assert torch.equal(memory("clean")["x"], memory("old")["x"][stays])
    assert all(
        words in " ".join(results("clean")["notes"])
        for words in ("Removed 12 of the 60", "1 of 4 are none", "1 are test rows")
    )
    shutil.rmtree("old")
    write_rows("more.csv", customers(20, 2)), write_rows("requests.csv", [{"customer": "c0"}])
    cli("fit", "--extend=clean", "--data.source=more.csv", "--data.remove=requests.csv", "--run_dir=later")
    assert results("later")["memory"] == [42, 16] and None not in results("later")["matrix"][-1]
    assert results("later")["samples_trained"] == 60 + 42 + 16


@pytest.mark.parametrize("lazy", [False, True])
def test_images_are_removed_by_their_content(npz, config, lazy, monkeypatch):
    monkeypatch.setenv("CL_REPLAY_WORKERS", "0")
    write_tree("photos", delivery(npz, [0, 1]), "_train")
    flags = ["--data.source=photos", "--data.num_tasks=1", "--model.buffer=Everything", f"--data.lazy={lazy}"]
    cli(
        "fit", f"--config={config}", *flags, "--model.readout=NearestMean", "--data.scenario=class", "--run_dir=old"
    )
    cli("fit", "--extend=old", "--data.remove=photos/ant", "--run_dir=clean")
    assert memory("clean")["y"].tolist() == [results("old")["class_names"][0].index("bee")] * 16
    for run in ("old", "clean"):
        cli("predict", f"--ckpt_path={run}/last.ckpt", "--input=photos", f"--output={run}.csv")
    assert read_rows("old.csv") == read_rows("clean.csv")


@pytest.mark.parametrize(
    "method",
    [
        {"objective": DERPlusPlus()},
        {"objective": DERPlusPlus(), "buffer": OnlineReservoir(30)},
        {"objective": [BalancedSoftmax(), LiveDistillation()], "readout": NearestMean()},
        {"objective": [Distillation(), WA()]},
    ],
)
def test_a_retired_class_leaves_the_memory_the_outputs_and_the_tests(npz, method):
    stream = tiny_stream(saved_classes(npz, 0, 1, 2, 3), num_tasks=2, scenario="class")
    fit(tiny_model(Concurrent(), **method), stream, RunFolder("old"))
    (name, _), (output, _) = stream.layout.names[0], stream.layout.outputs[0]
    model = fit(*extend("old", saved_classes(npz, 4, 5), retire_classes=[name]), RunFolder("new"))
    assert output in memory("old")["y"] and output not in memory("new")["y"]
    assert len(memory("new")["y"]) == (30 if "buffer" in method else 20)
    assert results("new")["test_sizes"] == [7, 14, 14] and np.isfinite(results("new")["acc"])
    x = stream.test[0].x
    assert Classifier.load_from_checkpoint("new/last.ckpt")(x).shape == model.eval()(x).shape == (14, 5)


def test_retiring_alone_changes_predictions_and_lasts(npz, config, capsys):
    data = saved_classes(npz, 0, 1, 2)
    cli(
        "fit",
        f"--config={config}",
        f"--data.source={data}",
        "--data.num_tasks=1",
        "--data.scenario=class",
        "--run_dir=old",
    )
    cli("fit", "--extend=old", "--data.retire_classes=[bee]", "--run_dir=new")
    cli("predict", "--ckpt_path=new/last.ckpt", f"--input={data}", "--output=out.csv")
    assert {row["prediction"] for row in read_rows("out.csv")} == {"ant", "cat"}
    cli("test", "--ckpt_path=new/last.ckpt")
    for rows in ([], [f"--input={data}"]):
        capsys.readouterr()
        cli("test", "--ckpt_path=new/last.ckpt", "--versus=old/last.ckpt", *rows)
        out, err = capsys.readouterr()
        assert "On 14 rows" in out and "retired classes are left out: bee" in err
    for flag, message in (
        (f"--data.source={data}", "the class bee is retired"),
        ("--data.retire_classes=[ant]", "fewer than two classes"),
        ("--data.remove_classes=[Ant]", "has no class Ant"),
    ):
        assert message in refused(capsys, "fit", "--extend=new", flag)


def test_a_blank_id_removes_nobody_and_a_removal_is_complete_only_with_its_checkpoint(monkeypatch):
    rows = [row | {"customer": ""} if n % 2 else row for n, row in enumerate(customers())]
    cli("fit", *QUICK, f"--data.source={write_rows('rows.csv', rows)}", "--data.id=customer", "--run_dir=old")
    write_rows("requests.csv", [{"customer": "", "why": "asked"}, {"customer": "c0-0", "why": "asked"}])
    command = "fit", "--extend=old", "--data.remove=requests.csv", "--run_dir=clean"

    def full(*_, **__):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("cl_replay.checkpoints.run_state.AtomicCheckpointIO.save_checkpoint", full)
        cli(*command)
    assert not Path("clean/results.json").exists()
    cli(*command)
    assert results("clean")["memory"] == [results("old")["memory"][0] - 1]
