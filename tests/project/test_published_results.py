"""The manual's tables are what the committed per-seed files give."""

import re
import runpy
import sys
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

import pytest
from support import ROOT, cli

from cl_replay.experiments.runs import find_runs
from cl_replay.experiments.statistics import compare
from cl_replay.experiments.sweep import Sweep

RESULTS = ROOT / "results"
NAMES = ["results", "published", "pretrained", "speed", "tables", "language"]
PAGES = [*(ROOT / "docs" / f"{name}.md" for name in NAMES), RESULTS / "README.md"]
PAGE = "\n".join(page.read_text() for page in PAGES)
# The sweeps whose reports stand in the manual, with their columns there.
COLUMNS = {
    "cifar100-study": "acc bwt just_learned delta_acc",
    "cifar100-methods": "acc delta_acc",
    "pretrained": "seeds acc acc_task_il memory",
    "pretrained-subset": "seeds acc acc_task_il memory",
    "backtest": "acc_next delta_acc_next seconds",
    "banking77": "seeds acc macro_f1 bwt MulticlassCalibrationError",
    "banking77-finetune": "seeds acc macro_f1 bwt memory",
    "bf16": "seeds acc delta_acc",
    "cifar100-task-il": "acc seconds delta_acc",
    "cifar100-class-il": "acc seconds delta_acc",
    "cifar100-parts": "delta_acc",
    "cifar100-parts-task": "delta_acc",
    "cifar100-map-class": "acc delta_acc p_acc",
    "cifar100-map-task": "acc delta_acc",
    "cifar100-forgotten": "acc delta_acc bwt samples",
    "cifar100-forgotten-task": "acc delta_acc bwt samples",
}
WITHOUT_TABLE = ["cifar100-30-epochs", "cifar100-30-epochs-class", "cifar100-reviews", "table1-narrow"]
PUBLISHED = ["online-mnist", "online-mnist-clser", "permuted-mnist", "online-cifar100", "online-cifar100-scr"]
B0 = ["cifar100-b0", "cifar100-b0-expand", "cifar100-b0-review", "cifar100-b0-joint"]


def tables_of(text):
    """Each table's rows of cells, without their padding and without the rule below the header."""
    tables = re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    return [[row.split() for row in table.splitlines() if row.strip("|-: ")] for table in tables]


def script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")


@pytest.mark.parametrize("sweep", COLUMNS)
def test_the_tables_are_the_reports(sweep, capsys):
    columns = ["--columns", *COLUMNS[sweep].split()]
    cli("report", RESULTS / sweep, "--format=markdown", *columns)
    tables = tables_of(capsys.readouterr().out)
    # Whole tables, in their order, so that no row or table passes in the place of another.
    assert tables and [table for table in tables_of(PAGE) if table in tables] == tables


@pytest.mark.parametrize("sweep", [*COLUMNS, *WITHOUT_TABLE, *PUBLISHED, *B0, "linear-mnist"])
def test_the_kept_runs_are_those_of_the_shipped_sweep(sweep):
    spec, records = Sweep(sweep), find_runs([RESULTS / sweep]).records
    assert all(record.results["complete"] for record in records)
    assert {(r.condition, r.variant, r.seed) for r in records} == set(
        product(spec.conditions, spec.variants, spec.seeds)
    )


@pytest.mark.parametrize(
    ("sweep", "variant", "baseline"),
    [
        ("cifar100-task-il", "cifar100-task-il", "concurrent, same recipe"),
        ("cifar100-task-il", "cifar100-task-il", "joint, same recipe"),
        ("cifar100-class-il", "cifar100-class-il", "concurrent, same recipe"),
        ("cifar100-class-il", "cifar100-class-il", "joint, same recipe"),
        ("cifar100-map-class", "balanced review", "as many steps"),
        ("cifar100-30-epochs", "cifar100-best", "concurrent"),
        ("cifar100-30-epochs", "hybrid", "concurrent"),
        ("table1-narrow", "hybrid", "concurrent"),
    ],
)
def test_the_differences_from_controls_are_the_reports(sweep, variant, baseline, capsys):
    cli("report", RESULTS / sweep, "--format=markdown", "--baseline", baseline, "--columns", "delta_acc")
    [row] = [line for line in capsys.readouterr().out.splitlines() if re.match(rf"\| {variant} +\|", line)]
    difference = row.split("|")[2].strip()
    assert "[" in difference and difference in PAGE


def test_the_backtests_second_year_is_that_of_the_kept_runs():
    records = find_runs([RESULTS / "backtest"]).records
    for variant in ("no replay", "replay", "retraining"):
        means = [100 * fmean(r.results["next_accuracies"][-12:]) for r in records if r.variant == variant]
        assert f"| {variant} | {fmean(means):.2f} ± {stdev(means):.2f} |" in PAGE


def test_the_backtests_page_has_no_heading_for_the_matrix_that_it_lacks():
    cli("report", RESULTS / "backtest", "--output=page.html")
    page = Path("page.html").read_text()
    assert "next ACC" in page and "on each task</h3>" not in page


@pytest.mark.parametrize(("sweep", "bwt"), [("paper-5x5", "bwt_final"), ("paper-table1", "bwt")])
def test_the_papers_tables_are_those_of_the_kept_runs(sweep, bwt, capsys):
    columns = ["acc", "delta_acc", bwt, f"delta_{bwt}"]
    cli("report", RESULTS / sweep, "--format=markdown", "--table_only", "--columns", *columns)
    records = find_runs([RESULTS / sweep]).records
    streams = dict.fromkeys(record.condition for record in records)
    ours = re.sub(r" \([-+.\d]+\)", "", PAGE)  # Without the papers' figures.
    for stream, (_, *rows) in zip(streams, tables_of(capsys.readouterr().out), strict=True):
        for row in rows:
            assert f"| {stream} {' '.join(row)}" in ours
            matrices = [r.results["matrix"] for r in records if (r.condition, r.variant) == (stream, row[1])]
            learned = [f"{100 * fmean(x[task][task] for x in matrices):.1f}" for task in range(len(matrices[0]))]
            assert f"| {' | '.join([stream, row[1], *learned])} |" in PAGE


def test_the_short_last_batchs_figures_are_those_of_the_kept_runs():
    short = [record.results for record in find_runs([RESULTS / "paper-short-batch"]).records]
    records = find_runs([RESULTS / "paper-5x5"]).records
    even = {r.seed: r.results["acc"] for r in records if (r.condition, r.variant) == ("corrupted", "concurrent")}
    for name in ("acc", "bwt_final"):
        values = [100 * run[name] for run in short]
        assert f"{fmean(values):.2f} ± {stdev(values):.2f}" in PAGE
    changes = [100 * (run["acc"] - even[run["seed"]]) for run in short]
    mean, margin = fmean(changes), 2.7764 * stdev(changes) / 5**0.5  # Student's t for five seeds.
    assert f"{mean:+.2f} [{mean - margin:+.2f}, {mean + margin:+.2f}]" in PAGE


def test_every_study_has_an_entry():
    entries = (RESULTS / "README.md").read_text()
    assert [each.name for each in RESULTS.iterdir() if each.is_dir() and f"`{each.name}`" not in entries] == []


def test_the_split_mnist_cells_are_the_reports():
    comparisons = compare(find_runs([RESULTS / "split-mnist"])).comparisons
    cells = [variant.estimates["acc"] for comparison in comparisons for variant in comparison.variants]
    assert sum(f"| {100 * cell.mean:.2f} ± {100 * cell.deviation:.2f} (" in PAGE for cell in cells) == 9


def test_the_similarity_table_is_the_scripts(monkeypatch, capsys):
    script(monkeypatch, "similarity_study.py", RESULTS / "similarity")
    table = capsys.readouterr().out
    assert "| --- |" in table and table in PAGE


def test_the_online_tables_are_the_scripts(monkeypatch, capsys):
    script(monkeypatch, "published_tables.py")
    tables = capsys.readouterr().out.split("\n\n")
    assert len(tables) == 4 and all(table in PAGE for table in tables)


def test_the_headline_table_is_the_scripts(monkeypatch, capsys):
    script(monkeypatch, "b0_table.py")
    table = capsys.readouterr().out
    assert "`cifar100-b0`" in table and table in PAGE and table in (ROOT / "README.md").read_text()


def test_the_linear_map_is_the_scripts():
    table = runpy.run_path(str(ROOT / "scripts" / "review_map.py"))["table"]()
    assert len(table.splitlines()) == 8 and table in PAGE


def test_a_kept_sweep_reports_the_same_and_overwrites_nothing(monkeypatch, capsys):
    script(monkeypatch, "keep_results.py", RESULTS / "table1-narrow", "copy")
    capsys.readouterr()
    reports = []
    for folder in (RESULTS / "table1-narrow", "copy"):
        cli("report", folder)
        reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1]
    with pytest.raises(SystemExit):
        script(monkeypatch, "keep_results.py", RESULTS / "split-mnist", "copy")


@pytest.mark.parametrize(
    ("study", "columns"),
    [
        ("domains", "loss delta_loss p_loss forgetting samples"),
        ("german", "loss delta_loss loss_wikipedia_change loss_maths_change delta_loss_maths"),
    ],
)
def test_the_language_tables_are_the_reports(study, columns, capsys):
    cli("report", RESULTS / f"language-{study}", "--format=markdown", "--table_only", "--columns", *columns.split())
    [table] = tables_of(capsys.readouterr().out)
    assert table in tables_of(PAGE)


def test_the_intents_table_is_the_report(capsys):
    options = ["--baseline=Finetune, buffer.capacity=0", "--columns", "acc", "delta_acc", "bwt"]
    cli("report", RESULTS / "intents", "--format=markdown", "--table_only", *options)
    [table] = tables_of(capsys.readouterr().out)
    assert table in tables_of(PAGE)
