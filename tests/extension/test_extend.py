"""A finished run goes on with new data, though its old training data is gone."""

import csv
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import (
    NAMES,
    ROOT,
    Killed,
    cli,
    delivery,
    fit,
    kill_at,
    on,
    outcome,
    refused,
    results,
    same_weights,
    saved_classes,
    tiny_model,
    write_tree,
)

from cl_replay import BalancedReview, Concurrent, GDumb, Hybrid, Joint, replay
from cl_replay.data import TaskStream
from cl_replay.errors import UsageError
from cl_replay.training import Classifier, RunFolder, extend

pytestmark = pytest.mark.filterwarnings("ignore:The test data of task")


def first_run(npz, scenario="class", folder="0", **settings):
    stream = TaskStream(saved_classes(npz, 0, 1), 1, class_order=["ant", "bee"], scenario=scenario, seed=0)
    return fit(
        tiny_model(**{"replay": Concurrent(), "learning": {"epochs": 5}, **settings}), stream, RunFolder(folder)
    )


METHODS = {
    "plain": {},
    "der++": {
        "objective": replay.DERPlusPlus(),
        "buffer": replay.Reservoir(14),
        "update": replay.WeightAverage(0.5),
    },
    "icarl": {
        "objective": replay.LiveDistillation(),
        "buffer": replay.ClassBalanced(18),
        "readout": replay.NearestMean(),
    },
    "hybrid": {
        "replay": BalancedReview(Hybrid(threshold=1.0, max_reviews=1)),
        "objective": replay.Distillation(),
        "learning": {"epochs": 5, "keep_optimizer_state": True},
    },
    "online": {"buffer": replay.OnlineClassBalanced(18), "objective": replay.DERPlusPlus()},
    "gdumb": {"replay": GDumb(), "buffer": replay.PerClass(10)},
    "ridge": {"freeze_backbone": True, "readout": [replay.Ridge(random_features=30), replay.ClassMeans()]},
}


@pytest.mark.parametrize(("method", "scenario"), [*((name, "class") for name in METHODS), ("hybrid", "task")])
def test_three_deliveries_match_one_run(npz, method, scenario):
    first_run(npz, scenario, **METHODS[method])
    for number, labels in ((1, (2, 3)), (2, (4, 5))):
        for path in Path().glob("*.npz"):
            np.savez(path, **{name: x for name, x in dict(np.load(path)).items() if name.endswith("test")})
        before = {path: path.read_bytes() for path in Path(str(number - 1)).iterdir()}
        model, stream = extend(
            str(number - 1), saved_classes(npz, *labels), class_order=NAMES[list(labels)].tolist()
        )
        fit(model, stream, RunFolder(str(number)))
        assert before == {path: path.read_bytes() for path in Path(str(number - 1)).iterdir()}

    settings = {"replay": Concurrent(), "learning": {"epochs": 5}, **METHODS[method]}
    options = {"class_order": NAMES.tolist(), "scenario": scenario, "standardize": "first_task", "seed": 0}
    whole = fit(tiny_model(**settings), single := TaskStream(saved_classes(npz, *range(6)), 3, **options))
    assert [kept.tolist() for kept in model.memory.kept] == [kept.tolist() for kept in whole.memory.kept]
    kept = dict(enumerate(whole.memory.kept))
    assert torch.equal(stream.train.x[model.samples.rows(kept)], single.train.x[whole.samples.rows(kept)])
    assert model.history.samples_trained == whole.history.samples_trained
    # Only the initial biases of the heads differ, and ridge does not use those.
    assert model.metrics()["acc"] == pytest.approx(whole.metrics()["acc"], abs=0 if method == "ridge" else 0.1)


def test_with_all_old_data_gone_its_cells_are_null_and_a_killed_extension_resumes(npz):
    first_run(npz, objective=replay.DERPlusPlus())
    Path("ant-bee.npz").unlink()
    source = saved_classes(npz, 2, 3)
    with pytest.warns(UserWarning, match="test data of task 0 is gone"):
        fit(*extend("0", source), RunFolder("whole"))
    found = results("whole")
    assert found["matrix"][0][0] > 0.7 < found["matrix"][1][1]
    assert (found["matrix"][1][0], found["acc"], found["inherited_tasks"]) == (None, None, 1)
    assert "is gone" in found["notes"][0]

    with pytest.raises(Killed):
        fit(*extend("0", source), RunFolder("broken"), kill_at(7))
    fit(*extend("0", source), RunFolder(), ckpt_path="broken/last.ckpt")
    assert outcome("broken") == outcome("whole")


def test_known_classes_keep_their_outputs_and_new_ones_grow_the_head(npz):
    parent, start = first_run(npz), []
    note = on("on_train_start", lambda module: start.append(module.network.heads.weight.clone()))
    model = fit(*extend("0", saved_classes(npz, 1, 2), class_order=["cat", "bee"]), note)
    assert model.layout.outputs == [[0, 1], [2, 1]]
    assert len(start[0]) == 3 and torch.equal(start[0][:2], parent.network.heads.weight)
    assert fit(*extend("0", saved_classes(npz, 5))).layout.outputs == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, x: x[:, :6] if name[0] == "x" else x, "was trained on"),
        (lambda name, x: x / 300 if name[0] == "x" else x, "was trained on"),
        (lambda name, x: x // 100 if name[0] == "x" else x, "one scale"),
        (lambda name, x: (x == "bee").astype(int) if name[0] == "y" else x, "matched by name"),
    ],
)
def test_data_that_does_not_fit_is_refused_before_anything_is_written(npz, change, message):
    first_run(npz)
    np.savez("new.npz", **{name: change(name, x) for name, x in delivery(npz, [1, 2]).items()})
    with pytest.raises(UsageError, match=message):
        fit(*extend("0", "new.npz"), RunFolder("1"))
    assert not Path("1").exists()


def test_the_stored_memory_of_another_run_on_the_same_data_is_refused(npz):
    first_run(npz)
    first_run(npz, folder="other", seed=1)
    shutil.copy("other/memory.pt", "0")
    with pytest.raises(UsageError, match="another run"):
        fit(*extend("0", saved_classes(npz, 2, 3)))


def test_runs_that_cannot_be_extended(npz, config, capsys):
    first_run(npz, replay=Joint(), folder="joint")
    cli("fit", "--config", config, "--run_dir=unfinished", "--trainer.max_steps=4")
    cli("fit", "--config", config, "--run_dir=run")
    new = f"--data.source={npz}"
    for flags, message in (
        (["joint", f"--data.source={saved_classes(npz, 2, 3)}"], "start a new run"),
        (["unfinished", new], "finish it first"),
        (["nowhere", new], "there is no run"),
        (["run"], "needs new data"),
        (["run", new, "--run_dir=run"], "already holds a run"),
        (["run", new, "--model.backbone.dropout=0.5"], "model.backbone.dropout was 0.0"),
        (["run", new, "--model.backbone=MLP"], "model.backbone was"),
        (["run", new, "--data.image_size=9"], "cannot change"),
        (["run", new, "--data.scenario=class"], "must stay so"),
    ):
        assert message in refused(capsys, "fit", "--extend", *flags)


def test_folders_of_photos_from_the_command_line(npz, config, capsys):
    for folder, labels in (("january", [0, 1]), ("february", [2, 3, 4, 5])):
        side = 8 if folder == "january" else 16
        for split in ("train", "test"):

            def save(image, path, _, side=side):
                image.resize((side, side), Image.Resampling.NEAREST).save(path.with_suffix(".png"))

            write_tree(f"{folder}/{split}", delivery(npz, labels), f"_{split}", save)
    flags = ["--data.source=january", "--data.num_tasks=1", "--data.scenario=class", "--model.learning.epochs=6"]
    cli("fit", "--config", config, *flags, "--model.replay=Concurrent", "--run_dir=first")
    shutil.rmtree("january/train")
    cli(
        "fit",
        "--extend",
        "first",
        "--data.source=february",
        "--data.num_tasks=2",
        "--run_dir=second",
        "--trainer.max_steps=5",
    )
    cli("fit", "--ckpt_path=second/last.ckpt", "--trainer.max_steps=-1")
    found = results("second")
    assert len(found["matrix"]) == 3 and found["acc"] > 0.45
    capsys.readouterr()
    cli("test", "--ckpt_path=second/last.ckpt")
    assert f"{100 * found['acc']:.2f}" in capsys.readouterr().out

    cli("predict", "--ckpt_path=second/last.ckpt", "--input=february/test", "--output=answers.csv")
    rows = list(csv.DictReader(Path("answers.csv").read_text().splitlines()))
    right = [Path(row["file"]).parent.name == row["prediction"] for row in rows]
    assert np.mean(right) == pytest.approx(np.mean(found["matrix"][-1][1:]))


def test_a_run_of_the_release_is_extended_while_its_data_is_at_hand():
    [folder] = (ROOT / "tests/release/f2d4316" / "sweep").glob("hybrid-seed1-*")
    cli("fit", "--extend", folder, "--data.source=digits", "--data.class_order=[3,8]", "--run_dir=run")
    found, then = results("run"), results(folder)
    assert [row[:-1] for row in found["matrix"][:-1]] == then["matrix"] and None not in found["matrix"][-1]
    assert not same_weights(*(Classifier.load_from_checkpoint(Path(each, "last.ckpt")) for each in ("run", folder)))


def test_samples_that_a_stated_split_puts_on_the_other_side_are_left_out(npz):
    first_run(npz)
    old, new = delivery(npz, [0, 1]), delivery(npz, [2, 3])
    sides = {"train": "test", "test": "train"}
    np.savez(
        "again.npz", **{f"{v}_{a}": np.r_[old[f"{v}_{b}"], new[f"{v}_{a}"]] for v in "xy" for a, b in sides.items()}
    )
    (stream := extend("0", "again.npz")[1]).setup()
    assert (stream.sizes[1], len(stream.test[1].y)) == (40, 14) and stream.warnings()[0].startswith("54 rows")
    np.savez("untested.npz", **new | {"x_test": old["x_train"], "y_test": old["y_train"]})
    with pytest.raises(UsageError, match="no row is held out"):
        extend("0", "untested.npz")[1].setup()


def test_in_the_domain_scenario_two_classes_of_one_output_cannot_make_a_task(npz, capsys):
    stream = TaskStream(
        saved_classes(npz, 0, 1, 2, 3), 2, class_order=NAMES[:4].tolist(), scenario="domain", seed=0
    )
    fit(tiny_model(), stream, RunFolder("0"))
    with pytest.raises(UsageError, match="share an output"):
        fit(*extend("0", saved_classes(npz, 0, 2)))
    model = fit(*extend("0", saved_classes(npz, 3)), RunFolder("1"))
    assert model.layout.outputs[-1] == [1]
    capsys.readouterr()
    cli("test", "--ckpt_path=1/last.ckpt")
    assert f"{100 * model.metrics()['acc']:.2f}" in capsys.readouterr().out


def test_in_the_domain_scenario_the_matching_of_new_names_is_said(npz):
    def outputs_and_warnings(*labels, **settings):
        (stream := extend("0", saved_classes(npz, *labels), **settings)[1]).setup()
        outputs = dict(zip(stream.layout.names[1], stream.layout.outputs[1], strict=True))
        return outputs, " ".join(stream.summary.warnings)

    first_run(npz, "domain")
    outputs, said = outputs_and_warnings(2, 3)
    assert f"{', '.join(sorted(outputs, key=outputs.get))} take the outputs of ant, bee" in said
    assert "data.class_order" in said
    assert outputs_and_warnings(2, 3, class_order=["dog", "cat"])[0] == {"dog": 0, "cat": 1}
    assert outputs_and_warnings(0, 2) == ({"ant": 0, "cat": 2}, "")


def test_anytime_metrics_cover_the_inherited_tasks_too_or_are_null(npz):
    before = first_run(npz, evaluate_every=4).history.during
    model = fit(*extend("0", saved_classes(npz, 2, 3)))
    during = model.history.during
    assert [each["row"] for each in during if each["task"] == 0] == [each["row"] for each in before] != []
    assert [each["step"] for each in during] == list(range(4 - 4 * len(before), model.global_step + 1, 4))
    assert model.stream.warnings() == []
    Path("ant-bee.npz").unlink()
    model = fit(*extend("0", saved_classes(npz, 2, 3)))
    assert model.metrics()["acc_anytime"] is None and "is gone" in model.stream.warnings()[-1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_is_not_inherited_is_said_or_refused(npz):
    arrays = dict(np.load(saved_classes(npz, 0, 1)))
    np.savez("old.npz", **{name: x[:7] if name.endswith("test") else x for name, x in arrays.items()})
    fit(tiny_model(), TaskStream("old.npz", 1, scenario="domain", standardize="none"), RunFolder("0"))
    assert "bee" in results("0")["notes"][0]
    np.savez("new.npz", **{name: x[:, ::-1] if name[0] == "x" else x for name, x in arrays.items()})
    model = fit(*extend("0", "new.npz", validation=0.2, standardize="none"))
    assert "validation" in model.stream.warnings()[-1] and model.metrics()["fwt"] is None
    with pytest.raises(UsageError, match=r"unset data\.mean"):
        extend("0", saved_classes(npz, 1, 0), mean=0.5, std=0.2)[1].setup()


def test_an_old_test_set_with_other_labels_is_not_the_same(npz):
    def unmeasured():
        (stream := extend("0", saved_classes(npz, 2, 3))[1]).setup()
        return stream.unmeasured

    first_run(npz)
    arrays, memory = dict(np.load("ant-bee.npz")), torch.load("0/memory.pt")
    np.savez("ant-bee.npz", **arrays | {"y_test": arrays["y_test"][::-1]})
    assert unmeasured() == [0]
    np.savez("ant-bee.npz", **arrays)
    memory["increments"][0]["tests"] = [f"{zlib.crc32(arrays['x_test'].transpose(0, 3, 1, 2).tobytes()):08x}"]
    torch.save(memory, "0/memory.pt")
    assert unmeasured() == []


def test_a_backbone_whose_library_has_renamed_a_layer_is_refused(config, npz, capsys):
    cli("fit", "--config", config, "--run_dir=old")
    checkpoint = torch.load("old/last.ckpt")
    checkpoint["state_dict"]["network.backbone.stem"] = checkpoint["state_dict"].pop("network.backbone.0.weight")
    torch.save(checkpoint, "old/last.ckpt")
    for command in (
        ["fit", "--extend=old", "--data.source", npz, "--run_dir=new"],
        ["fit", "--ckpt_path=old/last.ckpt"],
        ["test", "--ckpt_path=old/last.ckpt"],
    ):
        assert "such as network.backbone.stem: it was written with another version" in refused(capsys, *command)
    assert not Path("new").exists()
