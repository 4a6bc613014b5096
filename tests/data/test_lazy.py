"""Images that stay in their files, and lists of images."""

import csv
import json
import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from pretend_gpu import Gpu
from support import cli, fit, load, on, results, same_weights, tiny_model, tiny_stream
from torchvision.transforms import v2

from cl_replay import Concurrent, Finetune, replay
from cl_replay.data.decoding import Decoder
from cl_replay.errors import UsageError
from cl_replay.training import Classifier, RunFolder, extend

TESTED = [v2.Resize(10), v2.CenterCrop(8)]
AUGMENT = [v2.RandomResizedCrop(8), v2.RandomHorizontalFlip()]
LAZY = {"lazy": True, "test_transform": TESTED, "augment": AUGMENT, "scenario": "class"}
FLAGS = [
    "--data.lazy=true",
    "--data.test_transform=[{class_path: Resize, init_args: {size: 10}},"
    " {class_path: CenterCrop, init_args: {size: 8}}]",
    "--data.augment={class_path: RandomResizedCrop, init_args: {size: 8}}",
]


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    monkeypatch.setenv("CL_REPLAY_WORKERS", "0")


def quick_model(strategy=Concurrent()):
    return tiny_model(strategy, {"epochs": 1})


def photos(root="photos", labels=range(6)):
    """Of many sizes, in a colour for each class: 8 to train on and 3 to test on."""
    for label in labels:
        rng = np.random.default_rng(label)
        colour = rng.integers(60, 195, 3)
        for number in range(11):
            path = Path(root, "train" if number < 8 else "test", f"c{label}", f"{number:02}.jpg")
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray((colour + rng.integers(-60, 60, (*rng.integers(12, 30, 2), 3))).astype("u1")).save(path)
    return root


def as_tested(path):
    return v2.Compose(TESTED)(v2.functional.pil_to_tensor(Image.open(path)))


def write_lists(root, line="{} {}\n".format, encoding="utf-8"):
    for split in ("train", "test"):
        paths = sorted(Path(root, split).rglob("*.jpg"))
        text = "".join(line(path.relative_to(root).as_posix(), path.parent.name[1:]) for path in paths)
        Path(root, f"{split}.txt").write_bytes(text.encode(encoding))
    return f"{root}/train.txt"


@pytest.mark.parametrize(
    ("model", "data"),
    [
        ({"buffer": replay.Herding(12), "readout": replay.NearestMean()}, {"augment": True, "validation": 0.3}),
        ({"buffer": replay.OnlineReservoir(9), "learning": {"epochs": 1}, "evaluate_every": 1}, {"augment": True}),
        ({"freeze_backbone": True, "readout": replay.Ridge()}, {}),
        ({"objective": replay.DERPlusPlus()}, {"blurry": 0.3, "standardize": "first_task"}),
    ],
)
def test_lazy_images_give_the_run_that_decoded_ones_give(model, data):
    source, data = photos(labels=range(4)), {"num_tasks": 2, "image_size": 8, "scenario": "class", **data}
    eager, lazy = (
        fit(tiny_model(Concurrent(), **model), tiny_stream(source, lazy=x, **data)) for x in (None, True)
    )
    assert eager.history.matrix == lazy.history.matrix
    # The images' memory layout differs, and so does a convolution's rounding.
    torch.testing.assert_close(eager.state_dict(), lazy.state_dict(), atol=1e-4, rtol=1e-3)


def test_transforms_act_on_the_full_size_picture():
    def size_of(x):
        return torch.tensor([*x.shape[1:], 0], dtype=torch.uint8).view(3, 1, 1).expand(3, 8, 8)

    stream = load(photos(), **LAZY | {"augment": size_of}, class_order=["c0", "c1"])
    files, rows = sorted(Path("photos/train/c0").iterdir()), torch.arange(8)
    assert torch.equal(stream.store.view(rows), torch.stack([as_tested(file) for file in files]))
    sizes = stream.store.view(rows, torch.Generator())[:, :2, 0, 0].tolist()
    assert sizes == [list(Image.open(file).size[::-1]) for file in files]
    assert torch.equal(stream.test[0].x[0], as_tested("photos/test/c0/08.jpg"))


def test_a_run_does_not_depend_on_the_workers_and_leaves_none_behind(monkeypatch):
    def run(workers):
        monkeypatch.setenv("CL_REPLAY_WORKERS", workers)
        model = tiny_model(Concurrent(), {"epochs": 1, "batch_size": 6}, buffer=replay.OnlineReservoir(9))
        count = on("on_train_batch_end", lambda *_: counts.append(len(multiprocessing.active_children())))
        return fit(model, tiny_stream("photos", **LAZY), count)

    photos()
    counts, before = [], len(multiprocessing.active_children())
    assert same_weights(run("0"), kept := run("2"))
    assert max(counts) == before + 4 and len(multiprocessing.active_children()) == before and kept.finished


def test_no_more_than_a_batch_is_decoded_at_a_time(monkeypatch):
    stream, sizes, decode = load(photos(), **LAZY, num_tasks=1), [], Decoder.__getitem__
    monkeypatch.setattr(Decoder, "__getitem__", lambda self, own: sizes.append(len(own)) or decode(self, own))
    model = tiny_model(learning={"batch_size": 4}, buffer=replay.Herding(12), readout=replay.NearestMean())
    fit(model, stream, RunFolder("run"))
    assert max(sizes) <= 18 < len(stream.train.x)  # The 18 test images are one batch.


@pytest.mark.parametrize("settings", [LAZY, {}])
def test_damaged_files_are_named_before_training(settings):
    files = [Path(photos(labels=range(3)), "train", name) for name in ("c1/03.jpg", "c2/01.jpg")]
    for file in files:
        file.write_bytes(file.read_bytes()[:-30])  # Its header is whole.
    with pytest.raises(UsageError, match=r"c1/03\.jpg.*c2/01\.jpg"):
        load("photos", **settings)
    for file in files:
        file.unlink()
    assert len(load("photos", **settings).train.y) == 22


@pytest.mark.parametrize(("name", "workers"), [("train/c5/03.jpg", "1"), ("test/c5/09.jpg", "0")])
def test_a_file_that_is_damaged_during_a_run_costs_no_training(name, workers, monkeypatch):
    def stream():
        return tiny_stream("photos", **LAZY, class_order=[f"c{label}" for label in range(6)])

    file = Path(photos(), name)
    whole, content = fit(quick_model(), stream()), file.read_bytes()
    monkeypatch.setenv("CL_REPLAY_WORKERS", workers)
    with pytest.raises(UsageError, match=f"^the image .*{name} has changed.*--ckpt_path$"):
        fit(
            quick_model(),
            stream(),
            RunFolder("run"),
            on("on_train_start", lambda _: file.write_bytes(content[:99])),
        )
    assert torch.load("run/last.ckpt")["cl_replay"]["cursor"]["task"] == 2
    shutil.copy("photos/train/c0/00.jpg", file)
    with pytest.raises(UsageError, match="data differs"):
        fit(quick_model(), stream(), ckpt_path="run/last.ckpt")
    file.write_bytes(content)
    assert same_weights(whole, fit(quick_model(), stream(), ckpt_path="run/last.ckpt"))


def test_predict_and_export_know_the_test_transform(config, capsys):
    cli("fit", "-c", config, f"--data.source={photos()}", *FLAGS, "--data.scenario=class", "--run_dir=run")
    cli("samples", "-c", "run/config.yaml")
    cli("predict", "--ckpt_path=run/last.ckpt", "--input=photos/test", "--output=own.csv")
    cli("predict", "--ckpt_path=run/last.ckpt", "--output=test.csv")
    capsys.readouterr()
    cli("export", "--ckpt_path=run/last.ckpt")
    assert "CenterCrop" in capsys.readouterr().out
    rows, tested = (list(csv.DictReader(Path(name).read_text().splitlines())) for name in ("own.csv", "test.csv"))
    exported = torch.export.load("model.pt2", extra_files=(extra := {"test_transform": ""})).module()
    assert [step["init_args"] for step in json.loads(extra["test_transform"])] == [{"size": [10]}, {"size": [8, 8]}]
    x = torch.stack([as_tested(row["file"]) for row in rows])
    expected = exported(x).softmax(1).amax(1).tolist()
    assert [float(row["probability"]) for row in rows] == pytest.approx(expected, abs=1e-5)
    assert sorted(float(row["probability"]) for row in tested) == pytest.approx(sorted(expected), abs=1e-5)
    assert Classifier.load_from_checkpoint("run/last.ckpt")(x).shape == (18, 6)


@pytest.mark.parametrize("as_list", [False, True])
def test_an_extension_replays_full_size_pictures_whose_files_are_gone(as_list):
    def source(root, labels):
        return write_lists(photos(root, labels)) if as_list else photos(root, labels)

    first = fit(quick_model(), tiny_stream(source("old", range(4)), **LAZY, num_tasks=2), RunFolder("first"))
    rows = first.samples.rows(dict(enumerate(first.memory.kept))).sort().values
    views = first.stream.store.view(rows, torch.Generator().manual_seed(0))
    shutil.rmtree("old/train")
    second = fit(*extend("first", source("new", [4, 5])), RunFolder("second"))
    assert torch.equal(second.stream.store.view(torch.arange(len(rows)), torch.Generator().manual_seed(0)), views)
    assert None not in results("second")["matrix"][-1]
    shutil.rmtree("old")
    with pytest.warns(UserWarning, match="is gone"):
        fit(*extend("second", source("last", [6, 7])), RunFolder("third"))
    assert [value is None for value in results("third")["matrix"][-1]] == [True, True, False, False]
    with pytest.raises(UsageError, match="as its run did"):
        extend("first", "new", test_transform=v2.Resize((8, 8)))[1].setup()


def test_a_run_that_kept_nothing_can_be_extended():
    fit(quick_model(Finetune()), tiny_stream(photos("old", [0, 1]), **LAZY, num_tasks=1), RunFolder("first"))
    assert None not in fit(*extend("first", photos("new", [2, 3]))).history.matrix[-1]


def test_lazy_images_reach_a_gpu():
    gpu, model = Gpu(), tiny_model(Concurrent(), {"epochs": 1}, objective=replay.DERPlusPlus())
    with gpu.active():
        fit(
            model,
            tiny_stream(photos(labels=range(4)), **LAZY, num_tasks=2),
            RunFolder("run"),
            **gpu.trainer_flags(),
        )
    assert (results("run")["device"], results("run")["complete"]) == ("cuda", True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lazy": None}, "needs data.lazy"),
        ({"image_size": 8}, "unset data.image_size"),
        ({"corruptions": {0: "rotation"}}, "data.corruptions"),
        ({"kind": "permuted", "scenario": None}, "data.kind"),
        ({"test_transform": v2.Resize(8)}, "data.test_transform gives an image of shape"),
        ({"test_transform": v2.RandomCrop(8)}, "must not be random"),
        ({"augment": v2.RandomHorizontalFlip()}, "data.augment gives an image of shape"),
    ],
)
def test_what_lazy_images_cannot_do_is_refused(settings, cause):
    with pytest.raises(UsageError, match=cause):
        load(photos(labels=[0, 1]), **LAZY | settings)


def test_only_files_can_be_lazy(npz):
    with pytest.raises(UsageError, match=r"data\.lazy"):
        load(npz, lazy=True)


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"line": "{}\t{}\r\n\r\n".format, "encoding": "utf-8-sig"},
        {"line": '"{}";"{}";\n'.format},
        {"line": lambda path, label: f"  .\\{path.replace('/', chr(92))} , 0{label} \r"},
    ],
)
def test_a_list_gives_its_folders_samples(form):
    folders = load(photos(), image_size=8)
    for lazy in (None, True):
        own = load(write_lists("photos", **form), image_size=8, lazy=lazy)
        assert torch.equal(own.train.x[:], folders.train.x) and torch.equal(own.train.y, folders.train.y)
        assert torch.equal(own.test[2].x[:], folders.test[2].x)
        assert own.layout.names == [[name[1:] for name in names] for names in folders.layout.names]


def test_lists_are_found_side_by_side_or_by_splits_and_are_never_passed_over_in_silence():
    expected = load(write_lists(photos()), image_size=8).fingerprint
    assert "train.txt" in load("photos", image_size=8).summary.left_out[0]
    Path("set").mkdir()
    for old, new in (
        ("photos/train.txt", "set/train.txt"),
        ("photos/test.txt", "set/val.txt"),
        ("photos", "set/images"),
    ):
        Path(old).rename(new)
    assert load("set/train.txt", image_size=8).fingerprint == expected
    splits = {"train": "../train.txt", "test": str(Path("set/val.txt").absolute())}
    assert load("set/images", image_size=8, splits=splits).fingerprint == expected


def test_a_list_is_tested_by_the_one_of_its_own_name():
    expected = load(write_lists(photos()), image_size=8).fingerprint
    Path("photos/train.txt").rename("photos/train_6.txt")
    with pytest.raises(UsageError, match=r"whether train_6\.txt is tested by test\.txt"):
        load("photos/train_6.txt", image_size=8)
    with pytest.raises(UsageError, match="give the folder"):
        load("photos/train_6.txt", splits={"train": "train_6.txt", "test": "test.txt"})
    Path("photos/test.txt").rename("photos/val_6.txt")
    Path("photos/test.txt").write_text("test/c0/00.jpg 0")
    assert load("photos/train_6.txt", image_size=8).fingerprint == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train/c0/new.jpg", "line 17 must be"),
        ("train/c0/new.jpg 0 1", "line 17 must be"),
        ("train/c0/new.jpg,0,train", "line 17 must be"),
        ("train/c0/new.jpg NA", "labelled 'NA'"),
        ("train/c0/gone.jpg 0", "cannot read the image .*gone.jpg"),
        ("train/c0/01.jpg 1", "01.jpg is one file in the class 0 .* class 1"),
        ("test/c0/08.jpg 0", "08.jpg is one file in .*train.txt .*test.txt"),
    ],
)
def test_a_fault_in_a_list_is_named(line, cause):
    file = Path(write_lists(photos(labels=[0, 1])))
    shutil.copy("photos/train/c0/00.jpg", "photos/train/c0/new.jpg")
    file.write_bytes(file.read_bytes() + line.encode("latin-1"))
    with pytest.raises(UsageError, match=cause):
        load(file)
