"""Several readouts from one run, and what class-incremental papers report."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, fit, refused, results, tiny_model, tiny_stream

from cl_replay import Concurrent
from cl_replay.errors import UsageError
from cl_replay.replay import DERPlusPlus
from cl_replay.results.metric_table import incremental_accuracy, pooled_accuracy
from cl_replay.training import RunFolder


def test_incremental_and_pooled_accuracy_by_hand():
    matrix = torch.tensor([[0.9, torch.nan, torch.nan], [0.6, 0.8, torch.nan], [0.5, 0.7, 1.0]])
    assert incremental_accuracy(matrix) == pytest.approx((0.9 + 0.7 + 2.2 / 3) / 3)
    assert pooled_accuracy(matrix, [100, 100, 800]) == pytest.approx(0.92)


def test_unequal_tasks_with_their_task_il_and_pooled_accuracy_and_bytes(npz):
    stream = tiny_stream(npz, scenario="class", num_tasks=None, classes_per_task=[3, 2, 1])
    model = fit(tiny_model(Concurrent(), {"lr": 0.002}, objective=DERPlusPlus()), stream, RunFolder("run")).eval()
    found = results("run")
    x, y = (torch.cat(part) for part in zip(*stream.test, strict=True))
    masked = [
        float((model(x)[:, first:end].argmax(1) + first == y).double().mean())
        for (x, y), (first, end) in zip(stream.test, [(0, 3), (3, 5), (5, 6)], strict=True)
    ]
    assert found["test_sizes"] == [21, 14, 7]
    assert found["acc_pooled"] == pytest.approx(float((model(x).argmax(1) == y).double().mean()))
    assert found["acc_task_il"] == pytest.approx(np.mean(masked))
    assert found["acc_task_il"] > found["acc"] != found["acc_pooled"]
    # 24 images of 8 x 8 x 3 bytes, each with 6 logits.
    assert (found["memory_bytes"], found["device"]) == (24 * (192 + 6 * 4), "cpu")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes_per_task": [4, 3], "num_tasks": 2}, "need 7 classes"),
        ({"classes_per_task": [2, 2]}, "data.num_tasks"),
    ],
)
def test_task_sizes_that_do_not_fit_are_refused(npz, settings, message):
    with pytest.raises(UsageError, match=message):
        tiny_stream(npz, **settings).setup()


def test_each_readout_of_a_run_equals_a_run_with_that_readout_alone(config, capsys):
    flags = ["fit", "--config", config, "--data.scenario=class", "--model.learning.lr=0.002"]
    for folder, readout in (("both", "[head, nearest-mean]"), ("head", "Head"), ("mean", "NearestMean")):
        cli(*flags, f"--model.readout={readout}", f"--run_dir={folder}")
    both, head, mean = map(results, ("both", "head", "mean"))
    assert head["matrix"] == both["matrix"] != mean["matrix"]
    for name, alone in (("Head", head), ("NearestMean", mean)):
        assert both["readouts"][name] == {key: alone[key] for key in both["readouts"][name]}

    *_, logged = (row for row in csv.DictReader(Path("both/metrics.csv").read_text().splitlines()) if row["acc"])
    assert (float(logged["acc"]), float(logged["NearestMean/acc"])) == (head["acc"], mean["acc"])
    for command in (["report", "both"], ["test", "--ckpt_path=both/last.ckpt"]):
        capsys.readouterr()
        cli(*command)
        out = capsys.readouterr().out
        assert "NearestMean" in out and all(f"{100 * each['acc']:.2f}" in out for each in (head, mean))

    cli("predict", "--ckpt_path=mean/last.ckpt", "--output=mean.csv")
    rows = list(csv.DictReader(Path("mean.csv").read_text().splitlines()))
    assert np.mean([row["prediction"] == row["label"] for row in rows]) == pytest.approx(mean["acc_pooled"])
    assert "not fitted" in refused(capsys, "predict", "--ckpt_path=head/last.ckpt", "--model.readout=NearestMean")


def test_icarl_is_a_config(config):
    cli("fit", "--config", config, "--config=icarl", "--model.buffer.capacity=12", "--run_dir=run")
    assert results("run")["memory"] == [4, 4, 4]
    assert results("run")["acc"] > 0.6
