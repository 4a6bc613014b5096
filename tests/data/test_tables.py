"""Tables as a source, and tasks by a column."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.impute import MissingIndicator
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support import cli, customers, load, read_rows, results, write_rows

from cl_replay.data.tables import serving
from cl_replay.errors import UsageError

COLUMNS = {"label": "outcome", "id": "customer", "ignore": ["date"]}
QUICK = ["--config=table", "--model.learning.epochs=1", "--data.label=outcome", "--data.id=customer"]


def changed(rows, number, **values):
    return [row | values if place == number else row for place, row in enumerate(rows)]


def test_the_encoding_is_that_of_scikit_learn_fitted_to_the_training_rows():
    train, test = customers(), changed(customers(40, 10), 0, plan="Gold", spend="")
    write_rows("rows/train.csv", train), write_rows("rows/test.csv", test)
    stream = load("rows", **COLUMNS)
    numbers = [
        np.array([[float(row[c] or "nan") for c in ("age", "spend")] for row in own]) for own in (train, test)
    ]
    plans = [[[row["plan"].lower()] for row in own] for own in (train, test)]
    scaler, flags = StandardScaler().fit(numbers[0]), MissingIndicator(error_on_new=False).fit(numbers[0])
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(plans[0])
    for x, own, plan in zip((stream.train.x, stream.test[0].x), numbers, plans, strict=True):
        expected = np.hstack([np.nan_to_num(scaler.transform(own)), flags.transform(own), one_hot.transform(plan)])
        assert x.numpy() == pytest.approx(expected, abs=1e-6)
    assert "In 1 of 160 rows, plan is none of the model's categories." in stream.summary.notes
    assert [stream.layout.names[0][y] for y in stream.train.y] == [row["outcome"] for row in train]


def categories(stream):
    return [values[0] for _, kind, *values in stream.layout.encoding["inputs"] if kind == "is"]


def test_rows_that_are_held_out_or_come_later_do_not_shape_the_first_tasks_inputs():
    january = customers()
    february = [row | {"plan": "Gold", "spend": 1000 * row["spend"]} for row in customers(seed=1, month=2)]
    by_month = {"label": "outcome", "id": "customer", "task_by": "date", "task_period": "month", "validation": 0.3}
    alone, both = (
        load(write_rows("a.csv", january), **by_month),
        load(write_rows("b.csv", january + february), **by_month),
    )
    first, second = both.train.x.split(both.sizes)
    assert torch.equal(first[:, :-1], alone.train.x) and not first[:, -1].any() and second[:, -1].all()
    assert (float(first[:, 1].mean()), float(first[:, 1].std(correction=0))) == pytest.approx((0, 1), abs=1e-6)
    assert categories(both) == ["Basic", "Max", "Plus", "Gold"]
    assert not both.before_training(1).x[:, -1].any() and both.test[1].x[:, -1].all()


def test_an_extension_learns_a_new_category_and_a_number_that_was_constant():
    def month(name, plans, amounts):
        rows = [{"plan": plans[n % 2], "amount": amounts[n // 2 % 2], "n": n % 7} for n in range(200)]
        return write_rows(name, [row | {"y": f"{n % 2}-{row['amount'] > 5}"} for n, row in enumerate(rows)])

    flags = (
        "--model.learning.epochs=60",
        "--model.learning.keep_optimizer_state=true",
        "--model.update=WeightAverage",
    )
    cli(
        "fit",
        "--config=table",
        *flags,
        f"--data.source={month('a.csv', 'ab', [5, 5])}",
        "--data.label=y",
        "--run_dir=a",
    )
    cli("fit", "--extend=a", f"--data.source={month('b.csv', 'cd', [5, 5.001])}", "--run_dir=b")
    assert results("b")["matrix"][1] == [1, 1] and results("b")["sample_shape"] == [
        results("a")["sample_shape"][0] + 3
    ]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"spend": "1,5"}, "row 7: spend is '1,5', which is no number"),
        ({"spend": "inf"}, "row 7: spend is 'inf'"),
        ({"outcome": ""}, "row 7: outcome is empty"),
    ],
)
def test_a_doubtful_cell_is_refused_with_its_row(values, message):
    with pytest.raises(UsageError, match=message):
        load(write_rows("rows.csv", changed(customers(), 5, **values)), **COLUMNS)


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        ({}, {"label": None}, "say which column holds the classes"),
        ({}, {"label": "spend"}, "a quantity, not a class"),
        ({}, {"features": ["outcome"]}, "which is the label"),
        ({}, {"ignore": ["dat"]}, "no column 'dat'"),
        ({}, {"text": "plan"}, "TextEncoder"),
        ({}, {"mean": 0.0, "std": 1.0}, "data.mean"),
        ({}, {"task_by": "plan", "num_tasks": 2}, "task_by defines the tasks"),
        ({}, {"task_by": "plan", "task_period": "month"}, "data.date_format"),
        ({}, {"task_by": "plan", "task_order": ["Plus", "Gold"]}, "no row has Gold"),
    ],
)
def test_what_cannot_be_read_as_stated_is_refused(options, settings, message):
    with pytest.raises(UsageError, match=message):
        load(write_rows("rows.csv", customers(), **options), **COLUMNS | settings)


def test_a_table_past_the_limit_is_refused_unread():
    with Path("huge.csv").open("wb") as file:
        file.truncate(2**33 + 1)
    with pytest.raises(UsageError, match="over 8 GiB"):
        load("huge.csv", label="outcome")


def test_ids_and_columns_that_give_the_label_away_get_a_note():
    extra = [
        {"number": n, "refund": (row["outcome"] == "leave") * row["spend"], "desk": row["outcome"][0] + str(n % 3)}
        | row
        for n, row in enumerate(customers())
    ]
    warnings = load(write_rows("rows.csv", extra), label="outcome").warnings()
    reasons = {
        "customer": "an id",
        "number": "an id",
        "date": "dates",
        "desk": "label away",
        "refund": "label away",
    }
    assert {each.split()[2]: reasons[each.split()[2]] in each for each in warnings} == dict.fromkeys(reasons, True)


@pytest.mark.parametrize(
    ("pattern", "is_date"),
    [("2024/1/{}", True), ("{}.01.2024 10:30", True), ("12/{}/24", True), ("20{}-03", True), ("6-{}", False)],
)
def test_dates_are_left_out_and_ranges_are_not(pattern, is_date):
    rows = [row | {"when": pattern.format(10 + n % 3 * (1 + 4 * is_date))} for n, row in enumerate(customers(30))]
    stream = load(write_rows("rows.csv", rows), **COLUMNS)
    assert ("when" not in stream.layout.encoding["kinds"]) == is_date == ("dates" in str(stream.warnings()))


def test_values_are_exact_and_a_slip_joins_the_one_value_that_it_looks_like():
    rows = [{"code": ["007", "7", "AA", "Aa"][n % 4], "y": ["345.10", "345.1"][n % 2]} for n in range(40)]
    stream = load(write_rows("rows.csv", rows), label="y", categories=["code", "y"])
    assert categories(stream) == ["007", "7", "AA", "Aa"] and stream.layout.names == [["345.1", "345.10"]]
    slips = changed(
        customers(), 0, outcome=customers()[0]["outcome"].upper() + ".", plan=customers()[0]["plan"].lower()
    )
    assert load(write_rows("slips.csv", slips), **COLUMNS).layout.names == [["leave", "stay"]]
    with pytest.raises(UsageError, match="look alike"):
        load(write_rows("rows.csv", [row | {"y": "aA"[n % 2]} for n, row in enumerate(rows)]), label="y")


def test_a_category_that_was_constant_is_known_in_training_and_in_serving(monkeypatch):
    months = {1: ["AA", "AA"], 2: ["AA", "Aa"]}
    rows = [
        {"month": month, "gene": genes[n % 2], "shop": ["web", "Web"][month - 1], "n": n, "y": "ab"[n % 2]}
        for month, genes in months.items()
        for n in range(20)
    ]
    settings = {"label": "y", "task_by": "month", "features": ["gene", "shop", "n"], "holdout": "none"}
    stream = load(write_rows("rows.csv", rows), **settings)
    assert categories(stream) == ["Aa"]
    monkeypatch.setattr(serving, "ENCODING", stream.layout.encoding)
    monkeypatch.setattr(serving, "_categories", serving._categories.__wrapped__)
    assert serving.encode(rows) == pytest.approx(stream.train.x.numpy())


def test_a_mark_of_a_gap_among_numbers_is_no_class():
    rows = [{"x": n % 9, "y": "NA" if n == 7 else n % 2} for n in range(40)]
    with pytest.raises(UsageError, match="labelled 'NA'"):
        load(write_rows("rows.csv", rows), label="y", categories=["y"])


def test_a_count_is_no_class():
    counts = np.random.default_rng(0).geometric(0.01, 400)
    with pytest.raises(UsageError, match="ReplayLoop"):
        load(write_rows("rows.csv", [{"x": n % 9, "y": y} for n, y in enumerate(counts)]), label="y")


def test_task_order_cannot_take_one_version_for_another():
    write_rows("rows.csv", [row | {"version": x} for x in ("1.1", "1.9", "1.10") for row in customers(20)])
    with pytest.raises(UsageError, match="quotes"):
        load("rows.csv", **COLUMNS, task_by="version", task_order=[1.9, 1.10])
    assert load("rows.csv", **COLUMNS, task_by="version", task_order=["1.9", "1.10"]).layout.task_names == [
        "1.9",
        "1.10",
    ]


@pytest.mark.parametrize(
    ("values", "settings", "names"),
    [
        (["10", "9", "2"], {}, ["2", "9", "10"]),
        (["Mar", "Jan", "Feb"], {}, ["Mar", "Jan", "Feb"]),
        (["Mar", "Jan", "Feb"], {"task_order": ["Jan", "Mar"]}, ["Jan", "Mar"]),
        (
            ["2024-12-30", "2024-12-29 23:59", "2024/1/1"],
            {"task_period": "week"},
            ["2024-W01", "2024-W52", "2025-W01"],
        ),
        (
            ["2024-04-01T00:30+02:00", "2024-03-31", "2023-12-01"],
            {"task_period": "quarter"},
            ["2023-Q4", "2024-Q1", "2024-Q2"],
        ),
        (["01.02.2024", "02.01.2024"], {"task_period": "month", "date_format": "%d.%m.%Y"}, ["2024-01", "2024-02"]),
    ],
)
def test_tasks_come_in_the_stated_order(values, settings, names):
    rows = [row | {"when": value} for value in values for row in customers(20)]
    stream = load(write_rows("rows.csv", rows), **COLUMNS, task_by="when", **settings)
    assert stream.layout.task_names == names and stream.sizes == [16] * len(names)


@pytest.mark.parametrize("value", ["01/02/2024", "01-02-24"])
def test_a_date_whose_year_is_not_first_needs_its_format(value):
    path = write_rows("rows.csv", [row | {"date": value} for row in customers(20)])
    with pytest.raises(UsageError, match=r"data\.date_format"):
        load(path, label="outcome", task_by="date", task_period="month")


def test_classes_recur_and_arrive_and_old_tests_outlive_their_training_file():
    classes = [("stay", "leave"), ("stay",), ("pause", "leave")]
    for split, seed in (("train", 0), ("test", 5)):
        rows = [row for n, own in enumerate(classes) for row in customers(20, seed + n, own, month=n + 1)]
        write_rows(f"rows/{split}.csv", rows)
    cli("fit", *QUICK, "--data.source=rows", "--data.task_by=date", "--data.task_period=month", "--run_dir=run")
    assert results("run")["class_names"] == [["leave", "stay"], ["stay"], ["leave", "pause"]]
    sizes = {each["name"]: each["test_samples"] for each in results("run")["per_class"]}
    assert sizes == {"leave": 20, "stay": 30, "pause": 10}
    Path("rows/train.csv").unlink()
    cli(
        "fit",
        "--extend=run",
        f"--data.source={write_rows('april.csv', customers(20, 9, month=4))}",
        "--run_dir=more",
    )
    assert results("more")["task_names"] == ["2024-01", "2024-02", "2024-03", "2024-04"]
    assert None not in results("more")["matrix"][-1]


def test_predictions_show_the_users_ids_as_text():
    cli("fit", *QUICK, f"--data.source={write_rows('rows.csv', customers(classes=('=a', 'b')))}", "--run_dir=run")
    unlabelled = [{key: row[key] for key in ("plan", "age", "spend", "customer")} for row in customers(3)]
    write_rows("new.csv", changed(unlabelled, 1, customer="=1+1", spend=-500), delimiter=";")
    cli("predict", "--ckpt_path=run/last.ckpt", "--input=new.csv", "--data.separator=;", "--output=out.csv")
    found = read_rows("out.csv")
    assert [(row["row"], row["customer"]) for row in found] == [("2", "c0-0"), ("3", "'=1+1"), ("4", "c0-2")]
    assert {row["prediction"] for row in found} <= {"'=a", "b"}


def write_photos(pattern):
    rows = []
    for number in range(40):
        site, label, split = ["north", "south"][number // 20], "ab"[number % 2], ["train", "test"][number % 20 > 15]
        path = Path(pattern.format(site=site, label=label, split=split), f"{number:02}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (number, 0, 9)).save(path)
        rows.append({"file": str(path), "site": site, "label": label})
    return rows


@pytest.mark.parametrize("pattern", ["{site}/{label}", "{split}/{site}/{label}", "{site}/{split}/{label}"])
def test_the_top_folder_makes_the_tasks(pattern):
    write_photos(f"photos/{pattern}")
    stream = load("photos", task_by="folder", task_order=["south", "north"])
    for x, y in (stream.train, *stream.test):
        assert torch.equal(x[:, 0, 0, 0].long() % 2, y)
    assert [own.x[:, 0, 0, 0].min() >= 20 for own in stream.test] == [True, False] and stream.sizes == [16, 16]


@pytest.mark.parametrize("lazy", [False, True])
def test_a_column_of_image_paths(lazy):
    rows = write_photos("photos/{label}")
    stream = load(write_rows("rows.csv", rows), label="label", image="file", task_by="site", lazy=lazy)
    assert stream.test[1].x[:][:, 0, 0, 0].tolist() == [28, 29, 38, 39]
    shutil.rmtree("photos/b")
    with pytest.raises(UsageError, match=r"row 3 \(and 19 more rows\): file is .* no file"):
        load("rows.csv", label="label", image="file")
