"""Which rows are trained on and which are held out, and scoring a task before it is trained."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import cli, customers, fit, load, on, results, saved, table, tiny_model, tiny_stream, write_rows

from cl_replay import Concurrent
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.models import MLP
from cl_replay.training import RunFolder, extend

BY_MONTH = {"label": "outcome", "id": "customer", "task_by": "date", "task_period": "month"}


def visits(seed, count, owners, months=(1,)):
    """`serial` tells the rows apart."""
    rng = np.random.default_rng(seed)
    return [
        {
            "customer": f"c{rng.integers(owners)}",
            "date": f"2024-{rng.choice(months):02}-{rng.integers(1, 29):02}",
            "serial": seed * 1000 + number + 0.5,
            "outcome": str(rng.choice(["a", "b"])),
        }
        for number in range(count)
    ]


def owners(stream):
    return set(stream.train.ids) - {""}, {owner for test in stream.test for owner in test.ids} - {""}


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(30, 200), st.booleans(), st.sampled_from([0, 0.3]))
def test_no_owner_is_on_both_sides(seed, count, by_month, validation):
    write_rows("rows.csv", visits(seed, 300, count, months=(1, 2, 3)))
    given = BY_MONTH if by_month else {"label": "outcome", "id": "customer"}
    stream = load("rows.csv", **given, validation=validation)
    trained, tested = owners(stream)
    assert tested and trained.isdisjoint(tested)
    assert validation or sum(stream.sizes) + sum(len(test.y) for test in stream.test) == 300


@pytest.mark.parametrize("has_ids", [True, False])
def test_rows_and_owners_keep_their_sides_through_extensions(has_ids):
    columns = {"label": "outcome", "id": "customer" if has_ids else None, "features": ["serial"]}
    rows, trained, tested = visits(0, 100, 60), set(), set()
    model, stream = (
        tiny_model(Concurrent(), {"epochs": 1}, backbone=MLP([4])),
        TaskStream(write_rows("0.csv", rows), **columns),
    )
    for month in range(3):
        fit(model, stream, RunFolder(str(month)))
        assert None not in model.history.matrix[-1]
        if has_ids:
            trained, tested = trained | owners(stream)[0], tested | owners(stream)[1]
        else:
            trained |= set(stream.train.x[:, 0].tolist())
            tested |= {value for test in stream.test for value in test.x[:, 0].tolist()}
        assert trained.isdisjoint(tested)
        rows = list(np.random.default_rng(month).permutation(rows + visits(month + 1, 50, 90)))
        model, stream = extend(str(month), write_rows(f"{month + 1}.csv", rows))


@pytest.mark.parametrize("holdout", [None, "none"])
def test_rows_that_a_later_file_repeats_do_not_count_for_the_next_period(holdout):
    old, new = visits(0, 100, 600), visits(1, 50, 600)
    stream = TaskStream(
        write_rows("0.csv", old), label="outcome", id="customer", features=["serial"], holdout=holdout
    )
    fit(tiny_model(Concurrent(), {"epochs": 1}, backbone=MLP([4])), stream, RunFolder("0"))
    _, stream = extend("0", write_rows("1.csv", old + new))
    stream.setup()
    scored = set(stream.before_training(1).x[:, 0].tolist())
    assert scored and scored.isdisjoint(torch.cat([stream.earlier.x[:, 0], stream.test[0].x[:, 0]]).tolist())
    assert len(scored) == 50 if holdout else len(scored) < 20


def test_a_periods_test_rows_are_two_blocks_of_whole_days():
    rows = [
        {"date": f"2024-01-{day:02}", "day": day, "outcome": "ab"[n % 2], "n": day * 10 + n + 0.5}
        for day in range(1, 21)
        for n in range(6)
    ]
    np.random.default_rng(0).shuffle(rows)
    stream = load(write_rows("rows.csv", rows), **BY_MONTH | {"id": None})
    _, _, mean, deviation = stream.layout.encoding["inputs"][0]
    assert sorted((stream.test[0].x[:, 0] * deviation + mean).round().tolist()) == sorted([5, 6, 15, 16] * 6)


def test_copies_of_a_sample_stay_together():
    x = np.random.default_rng(0).normal(size=(150, 3))
    stream = saved({"x": np.r_[x, x[::-1]], "y": np.r_[x, x[::-1]][:, 0] > 0}, num_tasks=1)
    assert (
        set(stream.train.x[:, 0].tolist()).isdisjoint(stream.test[0].x[:, 0].tolist())
        and len(stream.test[0].y) > 50
    )


def test_a_long_tail_has_the_size_of_cifar_100_lt():
    """As in "Class-Balanced Loss Based on Effective Number of Samples", a factor of 100 leaves 10,847 images."""
    y = np.repeat(np.arange(100), 500)
    arrays = {
        "x_train": np.arange(50_000.0)[:, None],
        "y_train": y,
        "x_test": np.arange(100.0)[:, None] * 500 + 0.5,
        "y_test": y[::500],
    }
    stream = saved(arrays, imbalance=100)
    counts = stream.train.y.bincount().tolist()
    assert (sum(counts), counts[0], counts[-1]) == (10_847, 500, 5) and counts == sorted(counts, reverse=True)
    assert sum(len(test.y) for test in stream.test) == 100


def test_a_repeated_classs_rows_are_divided_among_its_tasks(npz):
    stream = load(npz, tasks=[[0, 1], [1, 2], [3, 1]])
    assert (stream.layout.scenario, stream.layout.outputs) == ("class", [[0, 1], [1, 2], [3, 1]])
    assert stream.sizes == [27, 27, 26] and len(stream.train.x.flatten(1).unique(dim=0)) == 80
    assert sum(int((test.y == 1).sum()) for test in stream.test) == 7
    with pytest.raises(UsageError, match="no class 9"):
        load(npz, tasks=[[0, 9]])


@pytest.mark.parametrize("holdout", [None, "none"])
def test_acc_next_is_each_tasks_accuracy_before_it_is_trained(holdout):
    months = [customers(60, n, ("stay", "leave", "pause")[: 2 + n // 2], month=n + 1) for n in range(3)]
    stream = TaskStream(write_rows("rows.csv", [row for own in months for row in own]), **BY_MONTH, holdout=holdout)
    expected = {}

    def score(module, *_):
        # Callbacks come before the module, so after a task's last epoch the next one has not begun.
        if (task := module.cursor.task + 1) < 3:
            x, y = stream.train.divided(stream.sizes)[task] if holdout else stream.test[task]
            expected[task] = float((module.network(x, 0).argmax(1) == y).double().mean())

    model = tiny_model(Concurrent(), backbone=MLP([8]))
    fit(model, stream, on("on_train_epoch_end", score), RunFolder("run"))
    found = results("run")
    assert found["next_accuracies"] == [None, *map(pytest.approx, expected.values())]
    assert found["acc_next"] == pytest.approx(sum(expected.values()) / 2) and 0.3 < found["acc_next"] < 0.9
    assert (found["acc"] is None) == (sum(stream.sizes) == 180) == bool(holdout)


@pytest.mark.parametrize("scenario", ["task", "class"])
def test_acc_next_is_null_where_tasks_share_no_output(npz, scenario):
    assert fit(tiny_model(), tiny_stream(npz, scenario=scenario)).metrics()["acc_next"] is None


def test_a_months_run_prints_a_few_lines_with_the_next_period_first(capsys):
    flags = "--config=table", "--data.label=outcome", "--data.id=customer", "--model.learning.epochs=1"
    cli("fit", *flags, f"--data.source={write_rows('a.csv', customers())}", "--run_dir=a")
    cli("fit", "--extend=a", f"--data.source={write_rows('b.csv', customers(seed=1))}", "--run_dir=b")
    last = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert last[0].startswith(f"Next ACC {100 * results('b')['acc_next']:.2f}") and len(last) < 7
    assert table(capsys, "b")[0]["metric"] == "acc_next"


def test_features_are_scaled_by_the_first_task_and_drawn_in_far_outside_its_range():
    x, y = np.array([-1.0, 1.0] * 10 + [5.0, 5000.0] * 10), np.arange(40) // 10
    arrays = {"x_train": x[:, None], "y_train": y, "x_test": x[:, None], "y_test": y}
    model = fit(tiny_model(Concurrent(), backbone=MLP([4])), saved(arrays, num_tasks=2, class_order=[0, 1, 2, 3]))
    found = model.network.normalize(torch.tensor([[0.0], [5.0], [5000.0]])).flatten().tolist()
    assert found == pytest.approx([0, 5 * np.log(1 + 2**0.5), 5 * np.log(2000)], abs=1e-4)
