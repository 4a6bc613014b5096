"""Plots for a paper, and the numbers beside them."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import BASE, OTHER, ROOT, cli, read_rows, refused, write_sweep

SCORES = {
    "base": BASE,
    "ER 10": OTHER,
    "ER 200": BASE,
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
        ["ER", "10"],
        ["ER", "200"],
        ["'=DER", "10"],
        ["'=DER", "200"],
    ]
    for row, scores in zip(rows, (BASE, OTHER, BASE, BASE, OTHER), strict=True):
        mean, deviation = 100 * np.mean(scores), 100 * np.std(scores, ddof=1)
        assert list(map(float, row[2:])) == pytest.approx([mean, mean - deviation, mean + deviation, 5])
    assert re.search(rb"/MediaBox \[ 0 0 234 ", Path("size.pdf").read_bytes())  # 3.25 inches
    assert "buffer.capacity" in refused(capsys, "report", "sweep", "--x=width", "--output=x.pdf")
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
    assert "| variant | seeds | ACC | Δ ACC | BWT | seconds |\n" in re.sub(" +", " ", capsys.readouterr().out)


def test_the_view_shows_any_metric_and_what_parts_log(capsys):
    cli("workspace", "--dry_run", "--metrics", "macro_f1", "--logged", "train/ewc_penalty")
    out = capsys.readouterr().out
    assert "macro F1, BWT of macro F1" in out and "ewc_penalty, All that parts log" in out
    cli("workspace", "--entity=e", "--dry_run", "--measure=loss", "--metrics", "loss_english")
    out = capsys.readouterr().out
    assert "After each task: loss, forgetting" in out and "loss_english" in out and "ACC" not in out


def sweep_of_sizes(variants):
    """Each variant has its strategy, and its samples of each of ten classes."""

    def change(variant, seed, results):
        replay, samples = variants[variant]
        parts = {"replay": replay, "objective": "CrossEntropy", "readout": "Head", "reestimate_batch_norm": False}
        parts |= {"buffer": {"samples": samples}, "update": "AGEM" if "GEM" in variant else None}
        parts |= {"learning": {"lr": 0.1 if replay == "Finetune" else 0.2}, "review": {"lr": 1}}
        model = {"class_path": "cl_replay.training.Classifier", "init_args": parts}
        results["settings"] = {"model": model, "data": {"seed": seed}, "trainer": {}}
        results |= {"memory": [10 * samples], "memory_bytes": 1000 * samples}

    write_sweep(dict.fromkeys(variants, BASE), change)


def plotted(*flags):
    cli("report", "sweep", "--output=x.pdf", *flags)
    return [" ".join(list(row.values())[:2]).strip() for row in read_rows("x-numbers.csv")]


def test_a_grid_of_sizes_gives_lines_and_a_level_for_a_buffer_that_nothing_reads(capsys):
    methods = {"none": "Finetune", "ER": "Concurrent", "GEM": "Finetune"}
    sweep_of_sizes({f"{name}, buffer.samples={n}": (replay, n) for name, replay in methods.items() for n in (5, 2)})
    assert plotted("--x=memory") == ["none", "ER 20", "ER 50", "GEM 20", "GEM 50"]
    assert plotted("--x=samples", "--y=memory", "--x_label=size") == ["none", "ER 2", "ER 5", "GEM 2", "GEM 5"]
    rows = read_rows("x-numbers.csv")
    assert [row["size"] for row in rows[1:3]] == ["2", "5"]
    assert [float(row["memory kB"]) for row in rows] == [0, 2, 5, 2, 5]
    cli("report", "sweep")
    assert "It keeps" not in capsys.readouterr().out


def test_variants_whose_names_differ_in_the_setting_alone_make_a_line(capsys):
    sweep_of_sizes(
        {
            "base": ("Finetune", 1),
            "LwF-2": ("Hybrid", 2),
            "LwF-20": ("Hybrid", 20),
            "one (small)": ("Concurrent", 2),
        }
    )
    assert plotted("--x=samples") == ["base", "LwF 2", "LwF 20", "one (small) 2"]
    assert plotted("--x=lr", "--only", "LwF-2")[0] == "base 0.1"  # The review's rate does not vary.
    for flag, cause in {
        "--x=sampels": "buffer.samples",
        "--y=fwt": "have no fwt",
        "--only=LwF-3": "is unknown",
    }.items():
        assert cause in refused(capsys, "report", "sweep", "--x=samples", "--output=x.pdf", flag)


def test_a_setting_that_the_conditions_vary_gives_a_line_for_each_of_their_other_settings():
    cli("report", ROOT / "results/linear-mnist", "--x=random_features", "--only=concurrent", "--output=x.pdf")
    rows = [list(row.values()) for row in read_rows("x-numbers.csv")]
    lines = [f"features, {tasks}, concurrent" for tasks in ("tasks agree", "task 1 flipped")]
    assert [row[:2] for row in rows] == [[line, x] for line in lines for x in ("260", "500", "2000")]
    assert [round(float(row[2]), 3) for row in rows[:3]] == [2.045, 0.742, 0.430]


def test_a_further_readout_has_a_line_of_its_own():
    cli("report", ROOT / "results/online-cifar100", "--x=memory", "--output=x.pdf")
    lines = {row["variant"] for row in read_rows("x-numbers.csv")}
    assert lines == {"ER", "ER (NearestMean)", "MIR", "MIR (NearestMean)"}


def test_showing_fewer_variants_leaves_holms_correction_as_it_is():
    write_sweep({"base": BASE, "other": OTHER, "third": OTHER[::-1]})
    cli("report", "sweep", "--output=all.csv")
    cli("report", "sweep", "--output=some.csv", "--only=other")
    assert read_rows("some.csv") == [row for row in read_rows("all.csv") if row["variant"] != "third"]


def test_an_interval_with_no_spread_gets_a_note_even_at_zero(capsys):
    write_sweep({"base": BASE, "other": BASE}, lambda name, _, run: run["matrix"][0].__setitem__(0, len(name) / 10))
    cli("report", "sweep")
    assert "the interval means nothing" in capsys.readouterr().out
