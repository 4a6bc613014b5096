"""No part of a source is misread, or ignored without a word."""

import itertools
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import cli, fit, load, refused, results, saved, tiny_model, write_tree
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from cl_replay import Concurrent
from cl_replay.data import TaskStream, storage
from cl_replay.errors import UsageError
from cl_replay.training import RunFolder

CLASSES = ["ant", "bee", "cat", "dog"]


def clean_arrays(seed=0, shape=(6, 7, 3)):
    rng, arrays = np.random.default_rng(seed), {}
    for split, count in (("_train", 6), ("_test", 5)):
        arrays[f"x{split}"] = rng.integers(256, size=(4 * count, *shape), dtype=np.uint8)
        arrays[f"y{split}"] = np.repeat(CLASSES, count)
    return arrays


def trees(**folders):
    arrays = clean_arrays()
    for split, folder in folders.items():
        write_tree(Path("set", folder), arrays, "_train" if split == "train" else "_test")
    return saved(arrays).fingerprint


def flat(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (7, 6)).save(Path(folder, "0.png"))


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training", "testing"),
        ("train", "eval"),
        ("Training", "Test"),
        ("TrainSet", "TestSet"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("mnist_png/training", "mnist_png/testing"),
    ],
)
def test_split_folders_by_their_usual_names(train, test):
    assert trees(train=train, test=test) == load("set").fingerprint


def test_what_is_left_out_is_printed_and_kept(capsys):
    clean = trees(train="train", test="val", other="extra")
    flat("set/test")
    Path("set/labels.csv").write_text("")
    flags = ["--model.backbone=MLP", "--model.learning.epochs=1", "--trainer.enable_progress_bar=false"]
    cli("fit", "--data.source=set", "--run_dir=run", *flags)
    assert capsys.readouterr().out.splitlines()[:5] == [
        "Read 24 training samples (train) and 20 test samples (val).",
        "  classes: 4 (ant, bee, cat, dog)",
        "  samples: 3 x 6 x 7 (channels x height x width), uint8, from 0 to 255",
        "  stream: 2 tasks in the task scenario, with 4 classes, 24 training and 20 test samples",
        "  left out: extra, labels.csv, test in set",
    ]
    found = results("run")
    assert found["data_fingerprint"] == clean
    assert found["data_summary"]["splits"]["test"] == {"name": "val", "samples": 20}


def test_what_is_left_out_of_a_split_outside_the_source_is_named():
    clean = trees(train="train", test="../elsewhere")
    splits = {"train": "train", "test": Path("elsewhere").resolve()}
    assert load("set", splits=splits).summary.left_out == []
    Path("elsewhere/ant/scan.raw").touch()
    stream = load("set", splits=splits)
    assert (stream.fingerprint, len(stream.summary.left_out)) == (clean, 1)


def test_a_missing_file_is_not_imported(monkeypatch):
    Path("train.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(".")
    for source in ("train.txt", "photos", "no_such_module.Rows"):
        with pytest.raises(UsageError, match=r"data\.source"):
            load(source)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    ("source", "setting"),
    [
        ("digits", {"splits": {"train": "a"}}),
        ("digits", {"image_size": 4}),
        ("data.npz", {"fields": [0, 1]}),
        ("data.npz", {"image_size": 4}),
        ("set", {"source_args": {"a": 1}}),
        ("set", {"axes": "NHWC"}),
        ([(np.ones(2), 0)], {"image_size": 4}),
        ([(np.ones(2), 0)], {"lazy": True}),
        ([(np.ones(2), 0)], {"label": "a"}),
    ],
)
def test_a_setting_that_the_source_would_ignore_is_refused(source, setting):
    trees(train="train")
    with pytest.raises(UsageError, match=f"data.{next(iter(setting))}"):
        TaskStream(source, **setting).setup()


def test_tiny_imagenet():
    arrays, lines = clean_arrays(), []
    for split, folder in (("_train", "train/{}/images"), ("_test", "val/images")):
        for number, (pixels, name) in enumerate(zip(arrays[f"x{split}"], arrays[f"y{split}"], strict=True)):
            (home := Path("set", folder.format(name))).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(home / f"{number:02}.png")
            lines += [f"{number:02}.png\t{name}\t0\t0\t5\t5\r\n"] if split == "_test" else []
    Path("set/val/val_annotations.txt").write_text("".join(lines))
    flat("set/test/images")
    assert load("set").fingerprint == saved(arrays).fingerprint


@pytest.mark.parametrize(
    ("train", "test"), [("learn", "check"), ("train", "query"), ("train_a", "train_b"), ("2023", "2024")]
)
def test_folders_whose_role_is_unclear_must_be_stated(train, test):
    clean = trees(train=train, test=test)
    with pytest.raises(UsageError, match=r"data\.splits"):
        load("set")
    assert load("set", splits={"train": train, "test": test}).fingerprint == clean


@pytest.mark.parametrize(
    "folders",
    [["images"], ["photos"], ["train", "test"], ["images", "annotations/trimaps"], ["train/a", "train/b", "test"]],
)
def test_folders_that_are_not_classes_are_refused(folders):
    for folder in folders:
        flat(f"set/{folder}")
    with pytest.raises(UsageError, match=r"data\.splits|one class"):
        load("set", scenario="class")


def test_links_neither_loop_nor_put_a_file_in_two_places():
    clean = trees(train="train", test="test")
    for name, target in (("loop", "."), ("up", ".."), ("root", "../..")):
        Path("set/train/ant", name).symlink_to(target)
    assert load("set").fingerprint == clean
    for link, target in (("test/ant/leak.png", "../../train/ant/001.png"), ("train/ant/other", "../bee")):
        Path("set", link).symlink_to(target)
        with pytest.raises(UsageError, match="one file"):
            load("set")
        Path("set", link).unlink()
    for splits in ({"train": "train", "test": "train"}, {"train": ".", "test": "test"}):
        with pytest.raises(UsageError, match=r"data\.splits"):
            load("set", splits=splits)


@pytest.mark.parametrize("offset", [0, 3000, 40_000])
def test_sixteen_bit_images_with_a_narrow_range_keep_it(offset):
    arrays = clean_arrays(shape=(6, 7))
    deep = {key: value.astype(np.uint16) + offset if key[0] == "x" else value for key, value in arrays.items()}
    write_tree("set/train", deep, "_train")
    write_tree("set/test", deep, "_test")
    assert torch.equal(load("set").train.x.float() - offset, saved(arrays).train.x.float())
    Image.new("L", (7, 6)).save("set/train/ant/000.png")
    with pytest.raises(UsageError, match="narrow range"):
        load("set")


def test_a_truncated_cache_is_written_again():
    clean = trees(train="train", test="test")
    load("set")
    [cached] = storage.cache_folder().glob("*.npy")
    cached.write_bytes(cached.read_bytes()[:500])
    assert load("set").fingerprint == clean


def standardised(stream):
    mean, std = (torch.tensor(x, dtype=torch.float64) for x in (stream.layout.mean, stream.layout.std))
    parts = torch.cat([stream.train.x, *(test.x for test in stream.test)]).double().movedim(1, -1)
    return ((parts - mean) / std).flatten(1)


def test_a_large_offset_and_channels_in_different_units_lose_nothing():
    rng, y = np.random.default_rng(0), np.arange(80) % 4
    table, series = rng.integers(100, size=(80, 2)), rng.normal(size=(80, 3, 24))
    units = np.array([0.01, 1000, 1])[:, None]
    for clean, settings, forms in (
        (table, {}, [table + np.array([1_700_000_000, 0]), table + 1.7e12, table * 1e60]),
        (series, {"axes": "NCL"}, [series * units, (series * units).transpose(0, 2, 1), series + 1e3 * units]),
    ):
        expected = standardised(saved({"x": clean, "y": y}, **settings))
        for x in forms:
            torch.testing.assert_close(standardised(saved({"x": x, "y": y})), expected, atol=0.05, rtol=0)
    with pytest.raises(UsageError, match=r"set data\.axes"):
        saved({"x": np.tile(series * units, (1, 3, 1)), "y": y})


def test_a_test_set_on_another_scale():
    arrays = {key: value + 0.5 if key[0] == "x" else value for key, value in clean_arrays().items()}
    assert saved(arrays).warnings() == []
    with pytest.raises(UsageError, match=r"test set runs from 0\.00.* training set from 0\.5 to 255\.5"):
        saved({**arrays, "x_test": arrays["x_test"] / 255})
    assert saved({**arrays, "x_test": arrays["x_test"] / 3}).warnings()
    [warning] = saved({**arrays, "x_test": arrays["x_test"] * 2 - 255}).warnings()
    assert "from -254 to 256" in warning


def test_predict_on_another_scale(capsys):
    arrays = {key: value + 0.5 if key[0] == "x" else value for key, value in clean_arrays().items()}
    np.savez("data.npz", **arrays)
    fit(tiny_model(Concurrent(), {"epochs": 1}), load("data.npz"), RunFolder("run"))
    command = ["predict", "--ckpt_path=run/last.ckpt", "--input=x.npy", "--task=0"]
    for x, is_warned in (
        (arrays["x_test"], False),
        (arrays["x_test"][:1] / 255, True),
    ):
        np.save("x.npy", x)
        cli(*command)
        assert ("Warning: The input x.npy runs from" in capsys.readouterr().err) == is_warned
    np.save("x.npy", arrays["x_test"] / 255)
    assert "put both on one scale" in refused(capsys, *command)


def test_arrays_that_may_be_a_test_set_must_be_stated():
    x, y, x_test, y_test = clean_arrays().values()
    for extra in ({"unseen": x_test, "truth": y_test}, {"x_test": x_test}, {"is_test": y == "ant"}):
        with pytest.raises(UsageError, match=r"data\.splits"):
            saved({"x": x, "y": y, **extra})
    assert saved({"x": x, "y": y, "ids": np.arange(24)}).summary.left_out == ["the arrays ids"]


def test_names_in_bytes_stay_apart():
    arrays = {**clean_arrays(), "classes": np.array(["café".encode(), b"caf\xe8", b"caf\xe9", b"tea"])}
    arrays |= {key: np.searchsorted(CLASSES, arrays[key]) for key in ("y_train", "y_test")}
    assert saved(arrays).summary.first_classes == ["café", r"caf\xe8", r"caf\xe9", "tea"]


@pytest.mark.parametrize("name", ["a.csv", "a.npy", "a.png", "a.pt", "a.zip"])
def test_other_kinds_of_file_point_to_a_dataset(name):
    Path("a.csv").write_text("1,2\n")
    np.save("a.npy", [1])
    torch.save(torch.ones(1), "a.pt")
    Image.new("L", (2, 2)).save("a.png")
    with zipfile.ZipFile("a.zip", "w") as archive:
        for number in range(50):
            archive.writestr(f"cats/{number}.png", "")
    with pytest.raises(UsageError) as refusal:
        load(name)
    line = str(refusal.value)
    assert len(line) < 300 and {"a.zip": "unpack it", "a.csv": "no rows"}.get(name, "PyTorch Dataset") in line


def random_form(rng, arrays):
    """The same data as someone else might have saved it: the source, and what they would state if asked."""
    train, test = rng.choice([("train", "test"), ("Training", "Testing"), ("train", "val"), ("one", "two")])
    kind = rng.choice(["folder", "npz", "npz", "datasets"])
    if kind == "folder":
        root = Path("set", *rng.choice([[], ["unpacked"]]))
        write_tree(root / train, arrays, "_train")
        write_tree(root / test, arrays, "_test")
        return "set", {"splits": {"train": Path(*root.parts[1:], train), "test": Path(*root.parts[1:], test)}}
    axes = rng.choice(["NHWC", "NCHW"])
    dtype, factor, offset = rng.choice(
        [("u1", 1, 0), ("i8", 1, 0), ("f4", 1 / 255, 0), ("f8", 1 / 127.5, -1), ("u2", 257, 0), ("f8", 1, 1e9)]
    )
    labels = rng.choice([np.array(CLASSES), np.arange(4), np.arange(4.0) + 1, np.array([b"a", b"b", b"c", b"d"])])
    pairs = {}
    for name, split in ((train, "_train"), (test, "_test")):
        x = (arrays[f"x{split}"].astype(float) * factor + offset).astype(dtype)
        y = labels[np.searchsorted(CLASSES, arrays[f"y{split}"])]
        pairs[name] = x.transpose(0, 3, 1, 2) if axes == "NCHW" else x, y
    if kind == "datasets":
        source = {name: list(zip(*pair, strict=True)) for name, pair in pairs.items()}
        return source, {"splits": {"train": train, "test": test}, "axes": axes}
    patterns = rng.choice([("x_{}", "y_{}"), ("{}_images", "{}_labels"), ("{}X", "{}Y"), ("a{}", "b{}")])
    names = {split: [pattern.format(split) for pattern in patterns] for split in pairs}
    if rng.random() < 0.3:
        names[train] = ["x", "y"]
    np.savez(
        "form.npz", **{n: array for split in pairs for n, array in zip(names[split], pairs[split], strict=True)}
    )
    return "form.npz", {"splits": {"train": names[train], "test": names[test]}, "axes": axes}


def test_every_form_gives_the_clean_data_or_names_the_setting_that_does():
    def read(source, **settings):
        stream = TaskStream(source, seed=0, **settings)
        stream.setup()
        return standardised(stream), stream.train.y, torch.cat([test.y for test in stream.test])

    rng, refusals = random.Random(0), 0
    for seed in range(30):
        shutil.rmtree("set", ignore_errors=True)
        arrays = clean_arrays(seed, rng.choice([(6, 7, 3), (4, 4, 3), (5, 5, 3)]))
        np.savez("clean.npz", **arrays)
        source, stated = random_form(rng, arrays)
        settings = {}
        for _ in range(3):
            try:
                found = read(source, **settings)
                break
            except UsageError as error:
                [name] = [name for name in stated if f"set data.{name}" in str(error) and name not in settings]
                settings[name] = stated[name]
        refusals += bool(settings)
        torch.testing.assert_close(found, read("clean.npz", axes="NHWC"), atol=1e-5, rtol=0)
    assert 5 < refusals < 25


class Rows:
    """A user's own class over a CSV file."""

    def __init__(self, path, train=True):
        self.rows = np.loadtxt(path, delimiter=",")[slice(24) if train else slice(24, None)]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index, 1:], int(self.rows[index, 0])


def test_a_dataset_by_its_import_path():
    arrays = clean_arrays(shape=(5,))
    x, y = (np.concatenate([arrays[f"{part}_train"], arrays[f"{part}_test"]]) for part in "xy")
    np.savetxt("rows.csv", np.c_[np.searchsorted(CLASSES, y), x], delimiter=",")
    flags = ["fit", "--data.source=test_layouts.Rows", "--data.source_args={path: rows.csv}"]
    flags += ["--model.backbone=MLP", "--model.learning.epochs=1"]
    splits = "{train: {train: true}, test: {train: false}}"
    with pytest.raises(UsageError, match=r"data\.splits"):
        load("test_layouts.Rows", source_args={"path": "rows.csv"})
    cli(*flags, f"--data.splits={splits}", "--run_dir=run")
    assert results("run")["data_fingerprint"] == saved(arrays).fingerprint
    cli("test", "--ckpt_path=run/last.ckpt")


def test_torchvisions_image_folder_and_samples_that_are_dicts():
    from torchvision import datasets, transforms

    clean = trees(train="train", test="test")
    for transform in (None, transforms.ToTensor()):
        source = {split: datasets.ImageFolder(f"set/{split}", transform) for split in ("train", "test")}
        (stream := TaskStream(source, seed=0)).setup()
        assert (stream.fingerprint, stream.summary.first_classes) == (clean, CLASSES)

    rows = {split: [{"img": x, "fine": y, "coarse": y // 2} for x, y in data] for split, data in source.items()}
    with pytest.raises(UsageError, match=r"img, fine, coarse: set data\.fields"):
        TaskStream(rows).setup()
    (stream := TaskStream(rows, fields=["img", "fine"], seed=0)).setup()
    assert stream.fingerprint == clean


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(3), index % 2


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (Noisy(torch.zeros(9)), "changes its samples at random"),
        (TensorDataset(torch.rand(9, 3), torch.rand(9)), "whole numbers or strings"),
        (TensorDataset(torch.rand(9, 3), torch.eye(9)), "needs 9 labels.*argmax.*ReplayLoop"),
        ((torch.rand(9, 3), torch.ones(9)), "TensorDataset"),
        (TensorDataset(torch.rand(9, 3), torch.ones(9), torch.ones(9)), r"set data\.fields"),
        ([("a sentence", 0), ("another", 1)], "array of numbers"),
        ([(torch.rand(3), 0), (torch.rand(4), 1)], "resize them"),
        ([(torch.rand(3), 0), (torch.ones(3).byte(), 1)], "one shape and scale"),
        (torch.utils.data.DataLoader([1]), "give its dataset"),
    ],
)
def test_datasets_that_we_cannot_read(dataset, message):
    with pytest.raises(UsageError, match=message):
        TaskStream(dataset).setup()


def test_splits_within_each_classs_folder():
    clean = trees(train="train", test="test")
    for split in ("train", "test"):
        for name in CLASSES:
            Path("set", name).mkdir(exist_ok=True)
            Path("set", split, name).rename(Path("set", name, split))
        Path("set", split).rmdir()
    with pytest.raises(UsageError, match=r"'\*/NAME'"):
        load("set")
    flat("set/bee/extra")
    stream = load("set", splits={"train": "*/train", "test": "*/test"})
    assert (stream.fingerprint, stream.summary.left_out) == (clean, ["bee/extra in set"])


def test_a_copy_of_the_classes_beside_them_is_not_a_class():
    trees(train=".", test="test")
    with pytest.raises(UsageError, match=r"test may not all be classes: set data\.splits"):
        load("set")


def test_wrappers_do_not_hide_that_two_splits_number_their_classes_differently():
    from torchvision import datasets, transforms

    clean = trees(train="train", test="test")
    train, test = datasets.ImageFolder("set/train"), datasets.ImageFolder("set/test", transforms.ToTensor())
    (stream := TaskStream({"train": Subset(train, range(24)), "test": test}, seed=0)).setup()
    assert (stream.fingerprint, stream.summary.first_classes) == (clean, CLASSES)
    Path("set/test/ant").rename("set/test/eel")
    other = datasets.ImageFolder("set/test")
    for source in ({"train": train, "test": Subset(other, range(20))}, ConcatDataset([train, other])):
        with pytest.raises(UsageError, match="differ"):
            TaskStream(source).setup()


def test_test_samples_that_are_copies_are_counted():
    arrays = clean_arrays()
    arrays["x_test"][:3] = arrays["x_train"][:3]
    assert saved(arrays).summary.notes == ["3 of the 20 test samples equal a training sample."]


def test_unix_times_in_float32_raise_no_alarm():
    x = np.c_[1.7e9 + np.arange(600), np.random.default_rng(0).normal(size=600)].astype(np.float32)
    stream = saved({"x": x, "y": np.arange(600) % 4})
    assert stream.warnings() == [] and standardised(stream).std(0).tolist() == pytest.approx([1, 1], abs=0.05)


def names_by_pixel(source):
    """For each brightness of a photo, the name of its class."""
    (stream := TaskStream(source, 1, seed=0)).setup()
    x, y = (torch.cat(part) for part in zip(stream.train, *stream.test, strict=True))
    name_of = dict(zip(stream.layout.outputs[0], stream.layout.names[0], strict=True))
    return sorted({(int(pixel), name_of[label]) for pixel, label in zip(x[:, 0, 0, 0], y.tolist(), strict=True)})


def numbered_photos(root, numbers=(1, 2, 10), count=3):
    for number in numbers:
        Path(root, str(number)).mkdir(parents=True)
        for copy in range(count):
            Image.new("L", (2, 2), number).save(Path(root, str(number), f"{copy}.png"))


class Relabelled(torch.utils.data.Dataset):
    def __init__(self, inner, change):
        self.inner, self.change = inner, change

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return x, self.change(y)


def test_a_datasets_names_are_used_only_while_its_labels_are_unchanged():
    from torchvision.datasets import ImageFolder

    class Numbered(ImageFolder):
        def find_classes(self, directory):
            return ["1", "10", "2"], {"1": 1, "10": 0, "2": 2}

    numbered_photos("set")
    numbered_photos("fewer", (1, 2))
    plain, right = ImageFolder("set"), [(1, "1"), (2, "2"), (10, "10")]
    for source in (
        Numbered("set"),
        ConcatDataset([Subset(Numbered("set"), rows) for rows in ([8, 0, 4], [1, 2, 3, 5, 6, 7])]),
        Relabelled(Subset(plain, range(8, -1, -1)), lambda y: y),
        {"train": plain, "test": ImageFolder("fewer")},
    ):
        assert names_by_pixel(source) == right
    assert names_by_pixel(Relabelled(plain, lambda y: y % 2)) == [(1, "0"), (2, "0"), (10, "1")]
    assert names_by_pixel(ImageFolder("set", target_transform=lambda y: 2 - y)) == [(1, "2"), (2, "0"), (10, "1")]


def test_folders_within_a_classs_folder_need_a_statement():
    clean = trees(train="train", test="test")
    unsplit = load("set/train").fingerprint
    Path("set/train/ant/more").mkdir()
    Path("set/train/ant/005.png").rename("set/train/ant/more/005.png")
    with pytest.raises(UsageError, match=r"data\.splits"):
        load("set/train")
    assert (load("set/train", splits={"train": "."}).fingerprint, load("set").fingerprint) == (unsplit, clean)


@pytest.mark.parametrize("folder_stays", [False, True])
def test_a_class_without_test_photos_is_learned(folder_stays):
    trees(train="train", test="test")
    shutil.rmtree("set/test/bee")
    if folder_stays:
        Path("set/test/bee").mkdir()
    stream = load("set", class_order=CLASSES)
    assert (stream.sizes, [len(test.y) for test in stream.test]) == ([12, 12], [5, 10])
    assert "bee" in stream.warnings()[0]


def test_a_class_of_one_sample_is_learned_and_a_task_without_tests_is_null():
    arrays = clean_arrays()
    lone = {"x": arrays["x_train"][5:], "y": arrays["y_train"][5:]}
    settings = {"class_order": CLASSES, "classes_per_task": [1, 3], "scenario": "class"}
    stream = saved(lone, **settings, validation=0.2, corruptions={0: "rotation"})
    assert (stream.sizes, [len(test.y) for test in stream.test]) == ([1, 12], [0, 3])
    model = fit(tiny_model(), stream)
    assert model.history.matrix[1][0] is None is model.metrics()["acc"] and model.history.matrix[1][1] is not None
    assert "Task 0" in stream.warnings()[1]


class Yielded(IterableDataset):
    """It fills one tensor again and again."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __iter__(self):
        row = torch.zeros(5)
        for x, y in zip(self.x, self.y, strict=False):
            yield row.copy_(torch.tensor(x)), y


def test_an_iterable_dataset(monkeypatch):
    x, y, *_ = clean_arrays(shape=(5,)).values()
    (stream := TaskStream(Yielded(x, y), seed=0)).setup()
    assert (stream.fingerprint, stream.warnings()) == (saved({"x": x, "y": y}).fingerprint, [])
    monkeypatch.setattr(storage, "memory_budget", lambda: 0)
    monkeypatch.setattr("cl_replay.data.readers.datasets.LEAST_ROOM", 10**5)
    for source, message in (
        (Yielded(itertools.cycle(x), itertools.cycle(y)), "endless"),
        (torch.utils.data.Dataset(), "not a Dataset"),
    ):
        with pytest.raises(UsageError, match=message):
            TaskStream(source).setup()
