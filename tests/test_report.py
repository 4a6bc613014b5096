import csv
import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import cli, refused

BASE = [0.612, 0.583, 0.655, 0.590, 0.634]
OTHER = [0.620, 0.589, 0.651, 0.607, 0.645]
HOSTILE = "=1+1 <script>x</script> a|b $\\bad{_&%#}$"


def write_sweep(variants, change=lambda variant, seed, results: None):
    runs = []
    for index, (variant, accuracies) in enumerate(variants.items()):
        for seed, acc in enumerate(accuracies):
            folder = Path("sweep", f"{index}-{seed}")
            runs.append({"condition": "", "variant": variant, "seed": seed, "folder": folder.name})
            if acc is None:
                continue
            plan = {"task": 1, "stages": [[1], [0]], "reason": variant, "scores": {"Cosine": {"0": -0.25}}}
            results = {"format": 1, "complete": True, "measure": "accuracy", "seed": seed, "settings": {}}
            results |= {"matrix": [[0.8, None], [acc, acc]], "acc": acc, "bwt": acc - 0.8, "bwt_final": acc - 0.8}
            results |= {"samples_trained": 1000, "train_seconds": 2, "evaluated_on": "test", "plans": [{}, plan]}
            change(variant, seed, results)
            folder.mkdir(parents=True)
            (folder / "results.json").write_text(json.dumps(results))
    Path("sweep/sweep.json").write_text(json.dumps({"format": 1, "baseline": "base", "runs": runs}))


def report(capsys, *flags, folder="sweep"):
    capsys.readouterr()
    cli("report", folder, *flags)
    return capsys.readouterr().out


def figures(capsys, *flags):
    rows = csv.DictReader(report(capsys, "--format=csv", *flags).splitlines())
    return {(row["variant"], row["metric"]): row for row in rows}


def test_intervals_match_scipy(capsys):
    write_sweep({"base": BASE, "other": OTHER})
    found = figures(capsys)
    row = found["other", "acc"]
    interval = stats.ttest_rel(OTHER, BASE).confidence_interval(0.95)
    assert (float(row["difference_low"]), float(row["difference_high"])) == pytest.approx(interval, abs=1e-12)
    assert (float(row["mean"]), float(row["deviation"])) == pytest.approx((stats.tmean(OTHER), stats.tstd(OTHER)))
    assert float(found["base", "just_learned"]["mean"]) == pytest.approx((0.8 + np.mean(BASE)) / 2)
    # By hand: differences 0.8, 0.6, -0.4, 1.7, 1.1; deviation 0.770; t = 2.776.
    assert "+0.76 [-0.20, +1.72]" in report(capsys)
    assert "| +0.76 [-0.20, +1.72] |" in report(capsys, "--format=markdown")
    assert r"$+0.76\ [-0.20, +1.72]$" in report(capsys, "--format=latex")
    assert float(figures(capsys, "--baseline=other")["base", "acc"]["difference_mean"]) == pytest.approx(-0.0076)


def test_unfinished_and_missing_seeds_are_named_and_left_out_of_pairs(capsys):
    def change(variant, seed, results):
        results["complete"] = (variant, seed) != ("base", 0)

    write_sweep({"base": BASE, "other": [*OTHER[:4], None], "lone": [None, 0.5]}, change)
    row = figures(capsys)["other", "acc"]
    interval = stats.ttest_rel(OTHER[1:4], BASE[1:4]).confidence_interval()
    assert (row["seeds"], row["pairs"], float(row["difference_low"])) == ("4", "3", pytest.approx(interval.low))
    for form in ("terminal", "markdown", "latex", "html"):
        out = report(capsys, f"--format={form}")
        assert "base, seed 0: Unfinished, and left out." in out
        assert "other, seed 4: Missing." in out
        assert "lone: An interval needs two or more seeds" in out


@pytest.mark.parametrize("key", ["evaluated_on", "class_order", "scenario"])
def test_runs_that_are_not_comparable_get_no_difference(capsys, key):
    write_sweep({"base": BASE, "other": OTHER}, lambda variant, _, results: results.update({key: variant}))
    assert f"Not comparable with base: they differ in {key}" in report(capsys)
    assert figures(capsys)["other", "acc"]["difference_mean"] == ""


def test_an_unreadable_run_is_named(capsys):
    write_sweep({"base": BASE})
    Path("sweep/0-1/results.json").write_text('{"format": 1, "compl')
    assert "0-1/results.json" in report(capsys)
    assert figures(capsys)["base", "acc"]["seeds"] == "4"


def test_names_stay_text(capsys):
    write_sweep({"base": BASE, HOSTILE: OTHER})
    assert (f"'{HOSTILE}", "acc") in figures(capsys)
    latex = r"=1+1 \textless{}script\textgreater{}x\textless{}/script\textgreater{} a\textbar{}b "
    assert latex + r"\$\textbackslash{}bad\{\_\&\%\#\}\$ &" in report(capsys, "--format=latex")
    assert r"\<script\>x\</script\> a\|b" in report(capsys, "--format=markdown")

    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    cli("report", "sweep", "--output=page.html")
    page.feed(Path("page.html").read_text())
    assert not {"script", "link"} & {name for name, _ in tags}
    assert [value[:5] for _, attributes in tags for name, value in attributes if name in ("src", "href")] == [
        "data:"
    ]
    assert {HOSTILE, "[new] [0]", "Cosine: task 0 -0.250", f"{100 * np.mean(OTHER):.2f}"} <= set(texts)


def test_loose_linear_runs_are_grouped_by_their_settings(capsys):
    for seed in (0, 1, 1):
        for flags in (["--model.replay=Sequential"], [], ["--model.buffer.capacity=8"]):
            cli("fit", "--config=linear", f"--seed_everything={seed}", *flags)
    out = report(capsys, "--baseline=Concurrent, buffer.capacity=24", folder="runs")
    assert "Sequential, buffer.capacity=24      2" in out
    assert "Δ G" in out
    assert "Concurrent, buffer.capacity=8, seed 1: Run more than once" in out
    assert "Mean error on each task" in report(capsys, "--format=html", folder="runs")


def test_mistakes_are_named(capsys):
    assert "no folder at nowhere" in refused(capsys, "report", "nowhere")
    assert "found no runs" in refused(capsys, "report", ".")
    write_sweep({"base": BASE})
    assert "did you mean 'base'" in refused(capsys, "report", "sweep", "--baseline=Base")
    assert ".html" in refused(capsys, "report", "sweep", "--output=table.xlsx")
