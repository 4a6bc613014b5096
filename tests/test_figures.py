"""Plots for a paper, and the numbers beside them."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import BASE, OTHER, cli, read_rows, refused, write_sweep

SCORES = {
    "base": BASE,
    "ER of10": OTHER,
    "ER of200": BASE,
    "=DER, capacity=200": OTHER[::-1],
    "=DER 10": BASE,
}


def sized(variant, seed, results):
    model = {"replay": variant.split()[0]} | (
        {"buffer": {"capacity": int(re.findall(r"\d+", variant)[0])}} if variant != "base" else {}
    )
    results["settings"] = {"model": model, "data": {"seed": seed}, "trainer": {}}


def test_a_score_against_a_setting_has_a_line_for_each_method(capsys):
    write_sweep(SCORES, sized)
    cli("report", "sweep", "--x=capacity", "--output=size.pdf")
    rows = [list(row.values()) for row in read_rows("size-numbers.csv")]
    assert [row[:2] for row in rows] == [
        ["base", ""],
        ["'=DER", "10"],
        ["'=DER", "200"],
        ["ER", "10"],
        ["ER", "200"],
    ]
    for row, scores in zip(rows, (BASE, BASE, OTHER, OTHER, BASE), strict=True):
        mean, deviation = 100 * np.mean(scores), 100 * np.std(scores, ddof=1)
        assert list(map(float, row[2:])) == pytest.approx([mean, mean - deviation, mean + deviation, 5])
    assert re.search(rb"/MediaBox \[ 0 0 234 ", Path("size.pdf").read_bytes())  # 3.25 inches
    assert "is unknown" in refused(capsys, "report", "sweep", "--x=width", "--output=x.pdf")
    assert "add --figures" in refused(capsys, "report", "sweep", "--x=capacity")


def test_each_figure_has_its_numbers_beside_it():
    write_sweep({"base": BASE, "other": OTHER})
    cli("report", "sweep", "--figures=figures")
    names = [f"{key}-{plot}" for key in ("acc", "bwt") for plot in ("after-tasks", "differences")]
    assert sorted(each.name for each in Path("figures").iterdir()) == [
        f"{x}.{kind}" for x in names for kind in ("csv", "pdf")
    ]
    [row], interval = read_rows("figures/acc-differences.csv"), stats.ttest_rel(OTHER, BASE).confidence_interval()
    assert [float(x) / 100 for x in list(row.values())[2:4]] == pytest.approx(list(interval))


def test_a_table_answers_first(capsys):
    write_sweep({"base": BASE, "other": OTHER})
    cli("report", "sweep", "--format=markdown")
    assert "| variant | seeds | ACC | Δ ACC | BWT | seconds |\n" in capsys.readouterr().out


def test_the_view_shows_any_metric_and_what_parts_log(capsys):
    cli("workspace", "--entity=e", "--dry_run", "--metrics", "macro_f1", "--logged", "ewc_penalty")
    out = capsys.readouterr().out
    assert "macro F1, BWT of macro F1" in out and "ewc_penalty, All that parts log" in out
    cli("workspace", "--entity=e", "--dry_run", "--measure=loss", "--metrics", "loss_english")
    out = capsys.readouterr().out
    assert "After each task: loss, forgetting" in out and "loss_english" in out and "ACC" not in out
