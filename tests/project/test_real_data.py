"""Split-MNIST against "Re-evaluating Continual Learning Scenarios" (Hsu et al., 2018), and against Avalanche."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli
from support_avalanche import avalanche, plugins
from torch import nn
from torch.utils.data import TensorDataset

from cl_replay import Concurrent
from cl_replay.data import TaskStream
from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import compare
from cl_replay.integrations import StrategyPlugin
from cl_replay.replay import TaskBalanced

pytestmark = [pytest.mark.real_data, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:No loggers")]
PUBLISHED = {
    "no replay": {"task": (93.46, 2.01), "domain": (55.16, 1.38), "class": (19.71, 0.08)},
    "rehearsal": {"task": (99.40, 0.08), "domain": (95.16, 0.49), "class": (90.78, 0.85)},
    "all data at once": {"task": (99.52, 0.16), "domain": (98.59, 0.15), "class": (97.53, 0.30)},
}


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """SPLIT_MNIST_RUNS may name the folder of an earlier sweep, whose finished runs are then reused."""
    folder = Path(os.environ.get("SPLIT_MNIST_RUNS") or tmp_path_factory.mktemp("split-mnist"))
    cli("sweep", "split-mnist", "--jobs=2", "--output", folder)
    report = compare(find_runs([folder]))
    return {(v.name, each.condition): v.estimates["acc"] for each in report.comparisons for v in each.variants}


@pytest.mark.parametrize("scenario", ["task", "domain", "class"])
@pytest.mark.parametrize("variant", PUBLISHED)
def test_a_published_cell(ours, variant, scenario):
    mean, deviation = PUBLISHED[variant][scenario]
    assert len(ours[variant, scenario].values) == 5
    assert 100 * ours[variant, scenario].mean == pytest.approx(mean, abs=max(1.5, 2 * deviation))


def test_the_plugin_agrees_with_fit(ours):
    stream = TaskStream("mnist", 5, class_order=[*range(10)], scenario="class", pad_to=32)
    stream.setup()

    def dataset(x, y):
        data = TensorDataset((x.flatten(1) - stream.layout.mean[0]) / stream.layout.std[0], y)
        data.targets = y.tolist()
        return data

    test = dataset(*map(torch.cat, zip(*stream.test, strict=True)))
    benchmark = avalanche.benchmarks.nc_benchmark(dataset(*stream.train), test, 5, False, shuffle=False)
    accuracies = []
    for seed in range(5):
        torch.manual_seed(seed)
        head = avalanche.models.IncrementalClassifier(400, initial_out_features=10)
        model = nn.Sequential(nn.Linear(1024, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), head)
        host = avalanche.training.Naive(
            model=model,
            optimizer=torch.optim.Adam(model.parameters(), fused=True),
            train_mb_size=128,
            train_epochs=4,
            eval_mb_size=512,
            plugins=[StrategyPlugin(Concurrent(), TaskBalanced(1100), mixing="repeat")],
            evaluator=plugins.EvaluationPlugin(avalanche.evaluation.metrics.accuracy_metrics(experience=True)),
        )
        host.train(benchmark.train_stream)
        accuracies.append(np.mean(list(host.eval(benchmark.test_stream).values())))
    fitted, mean, deviation = ours["rehearsal", "class"], np.mean(accuracies), np.std(accuracies, ddof=1)
    print(f"\nplugin {mean:.2%} ± {deviation:.2%}, fit {fitted.mean:.2%} ± {fitted.deviation:.2%}")
    assert abs(mean - fitted.mean) < np.hypot(deviation, fitted.deviation)
