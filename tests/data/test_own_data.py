"""Each messy form of a data set gives the clean form's tensors, or a message that names the file."""

import io
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib import format as npy
from PIL import Image
from support import Bomb, fit, load, same_weights, saved, tiny_model, write_tree

from cl_replay.data import storage
from cl_replay.data.readers.numpy_files import Npz, read_samples
from cl_replay.errors import UsageError
from cl_replay.models import MLP

NAMES = ["apple", "café au lait", "dog", "train"]


@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("x", lambda x: x.transpose(0, 3, 1, 2)),
        ("x", np.asfortranarray),
        ("x", lambda x: x / 255),
        ("x", lambda x: (x / 255).astype(np.float32)),
        ("x", lambda x: (x / 255).astype(np.float16)),
        ("x", lambda x: x.astype(">f4")),
        ("x", lambda x: x.astype(np.int64)),
        ("y", lambda y: y[:, None]),
        ("y", lambda y: y * 7 - 3),
        ("y", lambda y: y.astype(np.float32)),
        ("y", lambda y: (y * 3).astype(str)),
        ("y", lambda y: np.array(["ant", "bee", "cat", "dog", "eel", "é"])[y]),
        ("y", lambda y: np.array([b"a", b"b", b"c", b"d", b"e", b"f"])[y]),
    ],
)
def test_forms_of_an_npz_file(npz, part, change):
    arrays = {key: change(value) if key[0] == part else value for key, value in np.load(npz).items()}
    assert saved(arrays).fingerprint == load(npz).fingerprint


def test_other_names_compression_and_unrelated_objects(npz):
    arrays = {key.replace("x", "X").replace("test", "val"): value for key, value in np.load(npz).items()}
    assert saved({**arrays, "meta": np.array({})}, np.savez_compressed).fingerprint == load(npz).fingerprint


def test_a_missing_channel_axis(npz):
    forms = [{k: v[..., grey] if k[0] == "x" else v for k, v in np.load(npz).items()} for grey in (0, slice(1))]
    assert saved(forms[0]).fingerprint == saved(forms[1]).fingerprint


def test_feature_vectors_in_uneven_classes_that_the_tasks_do_not_divide():
    y = np.repeat(np.arange(5), [40, 2, 11, 25, 30])
    x = (np.eye(5)[y] + np.random.default_rng(0).normal(size=(108, 5)) / 10) * [1, 1e4, 1e-3, 1, 50] + 9
    stream = saved({"x": x, "y": y}, num_tasks=2, class_order=[0, 1, 2, 3, 4])
    assert (stream.sizes, [len(test.y) for test in stream.test]) == ([32 + 1 + 9, 20 + 24], [8 + 1 + 2, 5 + 6])
    model = fit(tiny_model(backbone=MLP([16]), learning={"epochs": 20, "decay_at": ()}), stream)
    assert model.metrics()["acc"] > 0.9


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("y_train", lambda y: np.array([Bomb()] * len(y)), "y_train.*Object"),
        ("y_train", lambda y: np.eye(6)[y], "needs 120 labels"),
        ("y_train", lambda y: y + 0.5, "y_train.*whole numbers"),
        ("y_test", lambda y: y + 1, r"the test set has classes .*: 6"),
        ("x_train", lambda x: x * np.nan, "x_train.*NaN"),
        ("x_train", lambda x: x[:, :3], r"x_train.*data\.axes"),
        ("x_test", lambda x: x[:, :7], "x_train.*x_test.*shapes"),
    ],
)
def test_bad_arrays_are_named(npz, key, change, message):
    arrays = dict(np.load(npz))
    with pytest.raises(UsageError, match=f"data.npz.*{message}"):
        saved({**arrays, key: change(arrays[key])})
    assert not Path("unpickled").exists()


def test_damaged_files_are_named(npz):
    content = bytearray(Path(npz).read_bytes())
    Path("cut.npz").write_bytes(content[:5000])
    content[5000] ^= 1
    Path("flipped.npz").write_bytes(content)
    np.savez("other.npz", images=[1])
    for name, message in (("cut", "intact"), ("flipped", "CRC"), ("other", "x_train.*images")):
        with pytest.raises(UsageError, match=f"{name}.npz.*{message}"):
            load(f"{name}.npz")


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((10**9, 8), "over 100,000,000 samples"),
        ((2, 10**5, 10**5), "values in a sample"),
        ((10**7, 10**6), "cannot read huge.npz: x_train"),
    ],
)
def test_sizes_are_refused_from_the_header(shape, message):
    npy.write_array_header_1_0(header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("huge.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
        archive.writestr("y_train.npy", "")
    with pytest.raises(UsageError, match=message):
        load("huge.npz")


def test_no_array_is_unpickled_or_read_past_its_end_where_it_is_mapped(monkeypatch):
    monkeypatch.setenv("CL_REPLAY_MEMORY_MB", "0")
    np.savez("objects.npz", x=[Bomb()]), np.save("objects.npy", [Bomb()]), np.save("cut.npy", np.arange(99))
    assert isinstance(whole := read_samples(Path("cut.npy")), np.memmap) and whole.sum() == 4851
    Path("short.npy").write_bytes(Path("cut.npy").read_bytes()[:-8])
    with pytest.raises(UsageError, match=r"objects\.npz: x"):
        Npz(Path("objects.npz")).read("x")
    for name in ("objects.npy", "short.npy"):
        with pytest.raises(UsageError, match=name):
            read_samples(Path(name))
    assert not Path("unpickled").exists()


def test_settings_past_the_limits_are_refused(npz):
    for settings, message in (({"pad_to": 10**5}, "data.pad_to"), ({"num_tasks": 10**6}, "at most 2,000")):
        with pytest.raises(UsageError, match=message):
            load(npz, **settings)
    with pytest.raises(UsageError, match=r"backbone\.hidden gives"):
        MLP([10**6, 10**6]).build([4])
    with pytest.raises(UsageError, match="GiB free"):
        storage.allocate([10**8, 10**7], np.dtype("u1"))


def test_data_past_the_memory_budget_is_mapped_and_trains_the_same(npz, monkeypatch):
    settings = {"corruptions": {1: ["rotation", "label_noise"]}, "validation": 0.2, "pad_to": 10, "augment": True}
    in_memory = fit(tiny_model(), load(npz, **settings))
    monkeypatch.setenv("CL_REPLAY_MEMORY_MB", "0")
    monkeypatch.setattr(storage, "CHUNK_VALUES", 1000)
    made, allocate = [], storage.allocate
    monkeypatch.setattr(storage, "allocate", lambda *args: made.append(allocate(*args)) or made[-1])
    stream = load(npz, **settings)
    assert all(isinstance(array, np.memmap) for array in [*made, Npz(Path(npz)).read("x_train")])
    assert {x.data_ptr() for x, _ in (stream.train, *stream.test)} <= {array.ctypes.data for array in made}
    assert same_weights(fit(tiny_model(), stream), in_memory)
    assert not list(storage.cache_folder().iterdir())


@pytest.fixture
def pictures():
    """Every third image is grey."""
    arrays = {}
    for split, count in (("_train", 24), ("_test", 8)):
        x = np.random.default_rng(count).integers(256, size=(count, 8, 6, 3), dtype=np.uint8)
        x[::3] = x[::3, ..., :1]
        arrays |= {f"x{split}": x, f"y{split}": np.repeat(NAMES, count // 4)}
    return arrays


def save_messily(image, path, index):
    pixels = np.asarray(image)
    if index % 6 == 0:
        image.convert("L").save(path.with_suffix(".PNG"))
    elif index % 6 == 3:
        Image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save(path.with_suffix(".png"))
    elif index % 6 == 1:
        image.convert("RGBA").save(path.with_suffix(".TIFF"))
    elif index % 6 == 2:
        palette = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(8, 6))
        palette.putpalette(pixels.tobytes())
        palette.save(path.with_suffix(".gif"))
    elif index % 6 == 4:
        (exif := Image.Exif())[274] = 6
        image.rotate(90, expand=True).save(path.with_suffix(".png"), exif=exif)
    else:
        image.save(path.with_suffix(".Bmp"))


@pytest.mark.parametrize("test_name", ["test", "Val"])
def test_a_messy_image_folder_equals_the_clean_arrays(pictures, test_name):
    write_tree("my images/train", pictures, "_train", save_messily)
    decomposed = [unicodedata.normalize("NFD", name) for name in pictures["y_test"]]
    write_tree(f"my images/{test_name}", {**pictures, "y_test": decomposed}, "_test", save_messily)
    for stray in (".DS_Store", "train/.DS_Store", "train/dog/._001.png", "train/dog/Thumbs.db", "train/README.txt"):
        Path("my images", stray).write_text("stray")
    Path("my images/train/.ipynb_checkpoints").mkdir()
    Path("my images/train/__MACOSX").mkdir()
    stream = load("my images")
    assert stream.fingerprint == saved(pictures).fingerprint
    assert sorted(stream.facts()["class_order"]) == NAMES


def test_a_single_tree_is_split_the_same_for_every_seed(pictures):
    write_tree("tree", pictures, "_train")
    stream = load("tree", class_order=NAMES)
    expected = torch.from_numpy(pictures["x_train"][4::6]).permute(0, 3, 1, 2)
    assert torch.equal(torch.cat([test.x for test in stream.test]), expected)
    assert stream.sizes == [10, 10]


def test_mixed_sizes_transparency_and_a_changed_file(pictures):
    write_tree("tree", pictures, "_train")
    load("tree")
    Image.new("RGB", (50, 20), (1, 2, 3)).save("tree/apple/000.png")
    Image.new("RGBA", (6, 8), (9, 9, 9, 0)).save("tree/apple/001.png")
    x = load("tree", class_order=NAMES).train.x
    assert (x.shape[1:], x[0].flatten(1).unique(dim=1).flatten().tolist(), x[1].min()) == (
        (3, 8, 6),
        [1, 2, 3],
        255,
    )
    assert load("tree", image_size=5).layout.shape == [3, 5, 5]


def test_a_grey_folder_has_one_channel(pictures):
    write_tree("tree", pictures, "_train", lambda image, path, _: image.convert("L").save(path.with_suffix(".jpg")))
    assert load("tree").layout.shape == [1, 8, 6]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("tree/dog/012.png").write_text("no image"), "cannot read the image tree/dog/012.png"),
        (lambda: Path("tree/dog/012.png").write_bytes(Path("tree/dog/012.png").read_bytes()[:90]), "012.png"),
        (lambda: Path("tree/dog/photo.HEIC").write_text("no decoder"), "photo.HEIC"),
        (lambda: Path("tree/empty").mkdir(), "tree/empty holds no images"),
        (lambda: shutil.copy("tree/dog/012.png", "tree"), "012.png has no class"),
    ],
)
def test_faults_in_a_folder_are_named(pictures, damage, message):
    write_tree("tree", pictures, "_train")
    damage()
    with pytest.raises(UsageError, match=message):
        load("tree")
    assert not list(storage.cache_folder().glob("*.npy*"))


def test_decoded_images_are_known_by_their_content(pictures):
    write_tree("tree", pictures, "_train")
    shutil.copytree("tree", "copy")
    assert load("tree").fingerprint == load("copy").fingerprint
    assert len(list(storage.cache_folder().glob("*.npy"))) == 1
