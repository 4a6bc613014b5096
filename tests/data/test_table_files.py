"""Tables as people save them give the clean file's result, or a message that names the cause."""

import csv
import gzip
from datetime import date, timedelta
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from support import customers, load, write_rows

from cl_replay.errors import UsageError

COLUMNS = {"label": "outcome", "id": "customer", "ignore": ["date"]}
ROWS = [
    row | {"spend": round(10 * row["spend"], 1), "plan": row["plan"].replace("Max", "Über")} for row in customers()
]


def text(separator=",", spend=str, **options):
    write_rows("made.csv", [row | {"spend": spend(row["spend"])} for row in ROWS], delimiter=separator, **options)
    return Path("made.csv").read_text("utf-8")


def german(value):
    return f"{value:,.1f}".translate(str.maketrans(",.", ".,"))


def shards(path):
    path.mkdir()
    for number, part in enumerate(pl.DataFrame(frame()).iter_slices(50)):
        part.write_parquet(path / f"part-{number:05}.parquet")


def workbook(path):
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("Notes").write(0, 0, "Customers of January")
        frame().write_excel(book, "Rows")


def frame():
    return pl.read_csv(text().encode())


FORMS = {
    "marked.csv": lambda: text().encode("utf-8-sig"),
    "utf16.csv": lambda: text("\t").encode("utf-16"),
    "windows.csv": lambda: text().replace("\n", "\r\n").encode("cp1252"),
    "german.csv": lambda: text(";", german).encode(),
    "thousands.csv": lambda: text(spend="{:,.1f}".format).encode(),
    "dollars.csv": lambda: text(spend="${}".format).encode(),
    "units.csv": lambda: text(spend="{} kg".format).encode(),
    "quoted.csv": lambda: text(quoting=csv.QUOTE_ALL).encode(),
    "bars.txt": lambda: text("|").encode(),
    "title.csv": lambda: f"Customers of January\n\n{text()}Total,,5,,,\n".encode(),
    "fenced.csv": lambda: f"```csv\n{text()}```\n".encode(),
    "remarks.csv": lambda: frame().with_columns(remarks=pl.lit("checked")).write_csv().encode(),
    "mac.csv": lambda: f"January\n{text()}".replace("\n", "\r").encode(),
    "sep.csv": lambda: f"sep=;\n{text(';')}".encode(),
    "gaps.csv": lambda: ("\n" + text().replace("\n", "\n\n,,,,,\n  \n")).encode(),
    "spaces.csv": lambda: text().replace(",", ", ").encode(),
    "r.csv": lambda: text().replace(",,", ",NA,").encode(),
    "rows.csv.gz": lambda: gzip.compress(text().encode()),
    "index.csv": lambda: frame().to_pandas().to_csv().encode(),
}
WRITERS = {
    "rows.xlsx": lambda path: frame().write_excel(path),
    "rows.parquet": lambda path: frame().write_parquet(path),
    "rows.jsonl": lambda path: frame().write_ndjson(path),
    "index.parquet": lambda path: frame().to_pandas().set_axis([n * n for n in range(120)]).to_parquet(path),
    "sheets.xlsx": workbook,
    "shards": shards,
}


@pytest.mark.parametrize("name", [*FORMS, *WRITERS])
def test_a_file_as_people_save_it_gives_the_clean_result(name):
    Path(name).write_bytes(FORMS[name]()) if name in FORMS else WRITERS[name](Path(name))
    assert load(name, **COLUMNS).fingerprint == load(write_rows("clean.csv", ROWS), **COLUMNS).fingerprint


def test_a_number_that_can_mean_two_things_needs_data_decimal():
    Path("rows.csv").write_text("amount;y\n" + "950;a\n1.050;b\n" * 20)
    with pytest.raises(UsageError, match=r"amount.*data\.decimal"):
        load("rows.csv", label="y")
    assert load("rows.csv", label="y", decimal=",").layout.encoding["inputs"] == [["amount", "number", 1000, 50]]


def test_a_quotation_mark_in_a_tab_separated_file_swallows_no_row():
    lines = ['"open\t1\ta', 'shut"\t2\tb', "plain\t3\ta", "plain\t4\tb"] * 10
    Path("rows.tsv").write_text("\n".join(["note\tn\ty", *lines]))
    assert load("rows.tsv", label="y", holdout="none").sizes == [40]


def test_dates_with_month_names_and_durations_are_no_categories():
    days = [date(2024, 1, 1) + timedelta(n // 2) for n in range(120)]
    rows = {"day": [f"{day:%d %b %Y}" for day in days], "wait": pd.to_timedelta(range(120), "m"), "y": [0, 1] * 60}
    pd.DataFrame(
        rows | {"band": pd.interval_range(0, 120), "month": pd.period_range("2024-01", periods=120, freq="M")}
    ).to_parquet("rows.parquet")
    assert load("rows.parquet", label="y", features=["day", "wait"]).layout.encoding["kinds"] == {"wait": "number"}
    assert load(
        "rows.parquet", label="y", features=["wait"], task_by="day", task_period="month"
    ).layout.task_names == ["2024-01", "2024-02"]


def test_a_test_file_with_no_labels_is_set_aside():
    write_rows("rows/train.csv", ROWS)
    write_rows("rows/test.csv", [row | {"outcome": ""} for row in customers(9, 1)])
    stream = load("rows", **COLUMNS)
    assert stream.sizes == [96] and "test.csv has no labels" in stream.warnings()[0]
