import csv
import json
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.stats.multitest import multipletests
from support import BASE, OTHER, cli, fit, refused, write_sweep

from cl_replay import Concurrent, Sequential
from cl_replay.data import RegressionStream
from cl_replay.experiments.estimates import Estimate, holm, seeds_needed
from cl_replay.replay import TaskBalanced
from cl_replay.training import Regressor, RunFolder

HOSTILE = "=1+1 <script>x</script> a|b $\\bad{_&%#}$"


def report(capsys, *flags, folder="sweep"):
    capsys.readouterr()
    cli("report", folder, *flags)
    return re.sub(" +", " ", capsys.readouterr().out)  # Columns are padded to their widest cell.


def figures(capsys, *flags):
    rows = csv.DictReader(report(capsys, "--format=csv", *flags).splitlines())
    return {(row["variant"], row["metric"]): row for row in rows}


def test_a_sweep_without_the_baseline_does_not_claim_a_difference(capsys):
    write_sweep({"base": BASE, "other": OTHER})
    shutil.copytree("sweep", "second")
    Path("second/sweep.json").write_text(Path("sweep/sweep.json").read_text().replace('"base"', '"renamed"'))
    out = report(capsys, "second", "--baseline=base", "--columns", "acc", "delta_acc")
    assert "second / base, seeds 0, 1, 2, 3, 4: Missing" in out
    assert out.count("Δ is the difference from") == 1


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


@pytest.mark.parametrize("seeds", [1, 2])
def test_the_caption_promises_a_spread_only_if_the_table_has_one(capsys, seeds):
    write_sweep({"base": BASE[:seeds], "other": OTHER[:seeds]})
    caption, table = report(capsys).split("\n", 1)
    assert ("±" in caption) == ("±" in table) == ("95%" in caption) == ("[" in table) == (seeds > 1)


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


@pytest.mark.parametrize("key", ["evaluated_on", "class_order", "scenario"])
def test_runs_that_are_not_comparable_get_no_difference(capsys, key):
    write_sweep({"base": BASE, "other": OTHER}, lambda variant, _, results: results.update({key: variant}))
    assert f"Not comparable with base: they differ in {key}" in report(capsys)
    assert figures(capsys)["other", "acc"]["difference_mean"] == ""


def test_unequal_memories_get_a_note(capsys):
    kept = {"base": [10, 14], "other": [80, 80], "same": [12, 12], "none": [0, 0]}
    write_sweep(dict.fromkeys(kept, BASE), lambda variant, _, results: results.update(memory=kept[variant]))
    assert re.findall(r"\w+: It keeps.*", report(capsys)) == ["other: It keeps 160 samples, and base 24."]


def test_a_seed_with_other_data_or_code_is_left_out_and_mixed_devices_are_named(capsys):
    def change(variant, seed, results):
        results |= {"source_fingerprint": str(seed == 1), "content": {"model": str(seed == 2)}}
        results |= {"versions": {"torch": "2", "numpy": str(seed)}, "device": "cuda" if seed else "cpu"}

    write_sweep({"base": BASE}, change)
    assert float(figures(capsys)["base", "acc"]["mean"]) == pytest.approx(np.mean([BASE[0], *BASE[3:]]))
    assert all(
        words in report(capsys) for words in ("1: Left out: its data", "2: Left out: its code", "device, numpy")
    )


def test_a_sweep_with_no_finished_run_gives_notes_and_no_plot(capsys):
    write_sweep({"base": [None], "other": BASE[:1]}, lambda variant, seed, results: results.update(complete=False))
    for form in ("terminal", "markdown", "latex", "html"):
        assert "base, seed 0: Missing" in report(capsys, f"--format={form}", "--bold")
    assert figures(capsys) == {}
    for flag in ("--output=plots.pdf", "--figures=figures"):
        assert "nothing to plot" in refused(capsys, "report", "sweep", flag)


def test_an_unreadable_run_is_named(capsys):
    write_sweep({"base": BASE})
    Path("sweep/0-1/results.json").write_text('{"format": 1, "compl')
    assert "0-1/results.json" in report(capsys)
    assert figures(capsys)["base", "acc"]["seeds"] == "4"


def test_names_stay_text(capsys):
    write_sweep({"base": BASE, HOSTILE: OTHER})
    assert (f"'{HOSTILE}", "acc") in figures(capsys)
    latex = r"=1+1 \ensuremath{<}script\ensuremath{>}x\ensuremath{<}/script\ensuremath{>} a\textbar{}b "
    assert latex + r"\${\textbackslash}bad\{\_\&\%\#\}\$ &" in report(capsys, "--format=latex")
    assert r"\<script\>x\</script\> a\|b" in report(capsys, "--format=markdown")

    tags, texts, page = [], [], HTMLParser()
    page.handle_starttag, page.handle_data = lambda *tag: tags.append(tag), texts.append
    cli("report", "sweep", "--output=page.html", "--bold")
    assert f"<b>{100 * np.mean(OTHER):.2f} ± " in Path("page.html").read_text()
    page.feed(Path("page.html").read_text())
    assert not {"script", "link"} & {name for name, _ in tags}
    links = [value for _, attributes in tags for name, value in attributes if name in ("src", "href")]
    assert len(links) == 4 and all(link.startswith("data:") for link in links)
    expected = {HOSTILE, "[new] [0]", "Cosine: task 0 -0.250", f"{100 * np.mean(OTHER):.2f}"}
    assert expected <= {text.strip() for text in texts}


def test_loose_linear_runs_are_grouped_by_their_settings(capsys):
    for seed in (0, 1):
        for strategy, capacity in ((Sequential(), 24), (Concurrent(), 24), (Concurrent(), 8)):
            model = Regressor(strategy, TaskBalanced(capacity), seed=seed)
            fit(
                model,
                RegressionStream(2, seed=seed),
                RunFolder(f"runs/{seed}-{type(strategy).__name__}-{capacity}"),
            )
    shutil.copytree("runs/1-Concurrent-8", "runs/again")
    out = report(capsys, "--baseline=Concurrent, buffer.capacity=24", folder="runs")
    assert "Sequential, buffer.capacity=24 2" in out
    assert "Δ G" in out
    assert "'Concurrent, buffer.capacity=8'" in refused(capsys, "report", "runs", "--baseline=nothing")
    assert "Concurrent, buffer.capacity=8, seed 1: Run more than once" in out
    assert "Mean error on each task" in report(capsys, "--format=html", folder="runs")


def test_a_setting_that_only_some_runs_of_own_code_have_sets_them_apart(capsys):
    def change(variant, seed, results):
        model = {"replay": "Concurrent"} | ({"decay": 3} if seed else {})
        results["settings"] = {"model": model, "data": {"seed": seed}, "trainer": {}}

    write_sweep({"base": BASE}, change)
    Path("sweep/sweep.json").unlink()
    seeds = {variant: row["seeds"] for (variant, metric), row in figures(capsys).items() if metric == "acc"}
    assert seeds == {"Concurrent, decay=None": "1", "Concurrent, decay=3": "4"}


def test_the_first_metric_is_the_score_even_where_acc_is_null(capsys):
    def change(variant, seed, results):
        results |= {
            "acc_next": results["acc"],
            "looks_forward": True,
            "acc": None,
            "bwt": None,
            "matrix": [[0.8, None], [None, None]],
        }

    write_sweep({"base": BASE, "other": OTHER}, change)
    out = report(capsys, "--format=markdown", "--bold")
    assert "| variant | seeds | next ACC | Δ next ACC | seconds |" in out and "+0.76 [-0.20, +1.72]" in out
    assert 'alt="acc_next-differences"' in report(capsys, "--format=html")


def test_mistakes_are_named(capsys):
    assert "nowhere" in refused(capsys, "report", "nowhere")
    assert "found no runs" in refused(capsys, "report", ".")
    write_sweep({"base": BASE})
    assert "did you mean 'base'" in refused(capsys, "report", "sweep", "--baseline=Base")
    assert ".html" in refused(capsys, "report", "sweep", "--output=table.xlsx")


THIRD = [0.640, 0.601, 0.671, 0.622, 0.649]


def test_holms_correction_matches_statsmodels(capsys):
    write_sweep({"base": BASE, "other": OTHER, "third": THIRD, "same": BASE, "worse": [x - 0.03 for x in OTHER]})
    tested = {"other": OTHER, "third": THIRD, "worse": [x - 0.03 for x in OTHER]}
    plain = [stats.ttest_rel(values, BASE).pvalue for values in tested.values()]
    found = figures(capsys)
    assert [float(found[name, "acc"]["p"]) for name in tested] == pytest.approx(plain)
    adjusted = multipletests(plain, method="holm")[1]
    assert [float(found[name, "acc"]["p_holm"]) for name in tested] == pytest.approx(adjusted)
    assert found["same", "acc"]["p_holm"] == ""
    assert f"| {adjusted[1]:.3f} |" in report(capsys, "--format=markdown")


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
@settings(max_examples=10)
def test_holm_on_any_values(values):
    holm(tests := [Estimate([], p=p) for p in values])
    assert [test.adjusted_p for test in tests] == pytest.approx(multipletests(values, method="holm")[1])


def power(effect, count):
    """The chance that a shifted normal exceeds the critical value times the sample's deviation."""
    deviations = np.sqrt(stats.chi2.ppf((np.arange(2000) + 0.5) / 2000, count - 1) / (count - 1))
    bounds, shift = stats.t.ppf(0.975, count - 1) * deviations, effect * np.sqrt(count)
    return np.mean(stats.norm.sf(bounds - shift) + stats.norm.cdf(-bounds - shift))


@pytest.mark.parametrize("effect", [0.05, 0.3, 1, 2, 3, 3.5, 5, 8, 11, 12, 30])
def test_the_seeds_needed_are_the_fewest_that_reach_the_power(effect):
    count = seeds_needed(effect * 3, 3)
    assert power(effect, count) >= 0.8
    assert count == 2 or power(effect, count - 1) < 0.8


@pytest.mark.parametrize("base", [[0.80, 0.90], [0.56, 0.70], [0.56, 0.70, 0.79], np.float32([0.56, 0.7]).tolist()])
def test_equal_differences_have_no_spread_whatever_the_rounding(capsys, base):
    write_sweep({"base": base, "other": [round(x + 0.01, 2) for x in base], "same": [x + 0.1 - 0.1 for x in base]})
    found = figures(capsys)
    for row in (found[variant, metric] for variant in ("other", "same") for metric in ("acc", "bwt")):
        assert (row["p"], row["p_holm"], row["difference_deviation"]) == ("", "", "0.0")
        assert row["difference_low"] == row["difference_high"]
    out = report(capsys, "--detect=1", "--columns", "delta_acc", "needed_acc", "--format=markdown")
    assert "| other | +1.00 [+1.00, +1.00] | - |" in out and "| same | +0.00 [+0.00, +0.00] | - |" in out
    assert "other: Every seed differs from base by the same ACC" in out


def test_sweeps_of_one_name_stay_apart(capsys):
    write_sweep({"base": BASE})
    for folder in ("a", "b"):
        shutil.copytree("sweep", f"runs/{folder}/study")
    rows = csv.DictReader(report(capsys, "--format=csv", folder="runs").splitlines())
    assert {row["condition"] for row in rows} == {"a/study", "b/study"}


def test_latex_holds_nothing_that_pdflatex_lacks(capsys):
    write_sweep({"base": BASE, "λ≤2 Ω naïve 猫Ж": OTHER})
    latex = report(capsys, "--format=latex")
    name = r"\ensuremath{\lambda}\ensuremath{\leq}2 \ensuremath{\Omega} na{\"\i}ve {[U+732B]}{[U+0416]} &"
    assert name in latex and latex.isascii()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_pdflatex_sets_any_name(capsys):
    letters = "".join(map(chr, [*range(0x20, 0x460), *range(0x2000, 0x2300)]))
    names = [letters[start : start + 60] for start in range(0, len(letters), 60)]
    write_sweep(dict.fromkeys(["base", "[a]", "*", HOSTILE, *names], BASE[:1]))
    cli("report", "sweep", "--output=table.tex", "--bold", "--label=a")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(preamble + r"\begin{document}\input{table}\end{document}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout[-500:]


def test_a_seed_that_diverged_is_said_to_have(capsys):
    write_sweep({"base": BASE}, lambda variant, seed, results: results.update(complete=seed > 1))
    [folder] = [path.parent for path in Path().rglob("results.json") if json.loads(path.read_text())["seed"] == 0]
    (folder / "diverged").touch()
    out = report(capsys)
    assert "base, seed 0: Diverged" in out and "base, seed 1: Unfinished" in out


def test_runs_from_before_a_correction_are_named(capsys):
    def built_in(name, **arguments):
        return {"class_path": f"cl_replay.{name}", "init_args": arguments}

    touched = {
        "ace": {"objective": [built_in("Distillation"), built_in("ERACE")]},
        "mir": {"retrieval": built_in("MIR")},
        "pretrained": {"backbone": built_in("Pretrained")},
        "half": {"update": built_in("AGEM")},
    }
    others = {"base": {"update": built_in("AGEM")}}

    def change(variant, seed, results):
        model, precision = (touched | others)[variant], "16-mixed" if variant == "half" else "bf16-mixed"
        results["settings"] = {"model": built_in("Classifier", **model), "trainer": {"precision": precision}}
        results |= {"revision": 1} if seed else {}

    write_sweep(dict.fromkeys(touched | others, BASE[:2]), change)
    noted = re.findall(r"Note: (.*): From before a correction", report(capsys))
    assert noted == [f"{name}, seed 0" for name in touched]


def test_seeds_needed_in_the_table(capsys):
    # The textbook figures for a paired test: 199, 34 and 15 pairs for effects of 0.2, 0.5 and 0.8.
    assert [seeds_needed(effect, 1) for effect in (0.2, 0.5, 0.8, 1e-4, 1e4)] == [199, 34, 15, None, 2]
    write_sweep({"base": BASE, "other": OTHER})  # The differences deviate by 0.770 points.
    assert "| other | 34 |" in report(capsys, "--detect=0.385", "--columns", "needed_acc", "--format=markdown")


def test_a_table_for_a_paper(capsys):
    def change(variant, seed, results):
        results["forgetting"] = 0.8 - results["acc"] + 0.1 * (variant == "third")
        results["evaluated_on"] = "validation" if variant == "apart" else "test"

    write_sweep({"base": BASE, "other": OTHER, "third": THIRD, "apart": [0.9] * 5}, change)
    manifest = json.loads(Path("sweep/sweep.json").read_text())
    first = [run | {"condition": "a_1"} for run in manifest["runs"]]
    second = [run | {"condition": "b"} for run in manifest["runs"] if run["variant"] in ("base", "other")]
    Path("sweep/sweep.json").write_text(json.dumps(manifest | {"runs": first + second}))
    flags = ["--columns", "acc", "forgetting", "--side_by_side", "--bold", "--caption=50% of it"]
    latex = report(capsys, *flags, "--label=tab:main", "--format=latex")
    assert r"\caption{50\% of it}\label{tab:main}" in latex and latex.count(r"\begin{table*}") == 1
    assert r"\multicolumn{2}{c}{a\_1} & \multicolumn{2}{c}{b} \\ \cmidrule(lr){2-3} \cmidrule(lr){4-5}" in latex
    rows = [line.split(" & ")[1:] for line in latex.splitlines() if line.startswith((" other", " third", " apart"))]
    bold = [["boldmath" in cell for cell in row] for row in rows]
    assert bold == [[False, True, True, True], [True, False, False, False], [False] * 4]
    assert "| third | **63.66 ± 2.66** | 26.34 ± 2.66 | - | - |" in report(capsys, *flags, "--format=markdown")
    assert "*63.66 ± 2.66" in report(capsys, *flags)
    assert r"\label{t-2}" in report(capsys, "--label=t", "--format=latex")

    assert "Note:" in latex and "Note:" not in report(capsys, "--table_only", "--format=latex")

    cli("report", "sweep", "--output=plots.pdf", "--only=base")
    assert len(re.findall(rb"/Type /Page\b", Path("plots.pdf").read_bytes())) == 4


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--columns ACC", "did you mean 'acc'"),
        ("--columns needed_acc", "needs --detect"),
        ("--detect 0", "above 0"),
        ("--format latex --label a}b", "--label may hold"),
        ("--label a", "is for LaTeX"),
        ("--format csv --bold", "leave out"),
        ("--format pdf", "needs --output"),
    ],
)
def test_table_flags_that_mean_nothing_are_refused(capsys, flags, named):
    write_sweep({"base": BASE})
    assert named in refused(capsys, "report", "sweep", *flags.split())
