import pickle
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, TinyNet, fit, on, tiny_model, tiny_stream
from torch.utils.data import TensorDataset

from cl_replay import Concurrent
from cl_replay.data import TaskStream, storage
from cl_replay.data.augment import crop_and_flip
from cl_replay.data.benchmarks import import_avalanche
from cl_replay.data.scales import Scale
from cl_replay.errors import UsageError
from cl_replay.models import MLP
from cl_replay.training import RunFolder


def ready(stream):
    stream.setup()
    return stream


def test_samples_reach_their_own_head_with_their_own_label():
    y = np.repeat([10, 20, 30, 40, 50, 60], 8)
    x = np.broadcast_to(y[:, None, None], (48, 4, 4)).astype(np.uint8)
    np.savez("coded.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    order, mixed = [50, 10, 60, 30, 20, 40], []

    def check(module, batch, _):
        place = torch.tensor([order.index(code) for code in batch.x[:, 0, 0, 0].tolist()])
        assert torch.equal(batch.y, place)
        assert torch.equal(batch.task, place // 2)
        open_outputs = module.network(batch.x, batch.task).isfinite()
        assert torch.equal(open_outputs, torch.arange(6) // 2 == batch.task[:, None])
        mixed.append(len(batch.task.unique()))

    model = tiny_model(Concurrent(), backbone=MLP([8]))
    fit(model, tiny_stream("coded.npz", class_order=order), on("on_train_batch_start", check))
    assert max(mixed) == 3


def avalanche_benchmark(npz, **options):
    def dataset(split):
        x, y = (torch.from_numpy(np.load(npz)[f"{part}_{split}"]) for part in "xy")
        data = TensorDataset(x.permute(0, 3, 1, 2) / 255, y)
        data.targets = y.tolist()
        return data

    options = {"task_labels": True, "fixed_class_order": [4, 1, 0, 5, 3, 2], **options}
    return import_avalanche().benchmarks.nc_benchmark(dataset("train"), dataset("test"), 3, **options)


def test_global_and_per_task_labels_give_one_matrix(npz):
    benchmarks = [avalanche_benchmark(npz, class_ids_from_zero_in_each_exp=local) for local in (False, True)]
    first, second = (fit(tiny_model(), TaskStream(benchmark=each)).history.matrix for each in benchmarks)
    assert first == second
    assert first[0][0] > 0.7


def test_a_benchmark_is_read_through_its_eval_transform_and_not_normalised_again(npz):
    benchmark = avalanche_benchmark(npz, train_transform=lambda x: x * 0, eval_transform=lambda x: x * 2 - 1)
    model = fit(tiny_model(), stream := TaskStream(benchmark=benchmark))
    expected = benchmark.train_stream[0].dataset.eval()[0][0]
    assert expected.min() < 0
    assert torch.equal(model.network.normalize(stream.train.x[:1])[0], expected)


def test_a_benchmark_without_task_labels_is_not_given_any(npz):
    assert ready(TaskStream(benchmark=avalanche_benchmark(npz, task_labels=False))).layout.scenario == "class"


def test_a_benchmark_with_one_test_set_for_all_experiences(npz):
    whole = avalanche_benchmark(npz)
    benchmark = import_avalanche().benchmarks.ni_benchmark(
        whole.original_train_dataset, whole.original_test_dataset, 2, balance_experiences=True, seed=0
    )
    stream = ready(TaskStream(benchmark=benchmark))
    assert (stream.sizes, [len(test.y) for test in stream.test]) == ([60, 60], [42, 42])
    assert sorted(stream.layout.outputs[1]) == list(range(6))


@pytest.mark.counts_flops
def test_only_training_batches_are_augmented_and_all_is_normalised_and_corrupted_once(npz):
    stream = tiny_stream(npz, augment=True, corruptions={0: ["rotation"]})
    seen, batches = [], []

    class Watched(TinyNet):
        def build(self, shape):
            net = super().build(shape)
            net.register_forward_pre_hook(lambda layer, x: seen.append((layer.training, x[0].clone())))
            return net

    model = tiny_model(Concurrent(), backbone=Watched(), learning={"epochs": 4}, reestimate_batch_norm=False)
    fit(model, stream, on("on_train_batch_start", lambda module, batch, _: batches.append(batch)))
    raw = np.load(npz)["x_train"][np.isin(np.load(npz)["y_train"], stream.layout.classes[0])].astype(float)
    mean, std = (torch.tensor(f(raw, axis=(0, 1, 2))).float().view(3, 1, 1) for f in (np.mean, np.std))
    trained = torch.cat([x for training, x in seen if training])
    torch.testing.assert_close(trained, (torch.cat([batch.x for batch in batches]) - mean) / std)
    tested = torch.cat([x for training, x in seen if not training][2:])
    expected = torch.cat([stream.test[task].x for task in (0, 0, 1, 0, 1, 2)])
    torch.testing.assert_close(tested, (expected - mean) / std)

    # Each replayed image is one of the 18 shifts and flips of a stored, corrupted image.
    stored = torch.nn.functional.pad(stream.train.x[model.memory.kept[0]], [1] * 4)
    crops = torch.cat([stored[..., i : i + 8, j : j + 8] for i in range(3) for j in range(3)])
    allowed = {image.numpy().tobytes() for image in torch.cat([crops, crops.flip(-1)])}
    replayed = [image.numpy().tobytes() for batch in batches[12:] for image in batch.x[batch.task == 0]]
    assert len(replayed) == 8 * 4 * 2
    assert set(replayed) <= allowed
    assert len(set(replayed)) > 4 * 8


def test_crop_and_flip_reaches_every_shift_and_flip():
    x = torch.arange(1, 65, dtype=torch.uint8).view(1, 1, 8, 8).expand(500, 1, 8, 8)
    assert len(crop_and_flip(x, torch.Generator().manual_seed(0)).unique(dim=0)) == 18


def test_plain_views_of_samples_in_memory_enter_one_file(npz):
    stream, entered = ready(tiny_stream(npz)), set()
    sys.setprofile(lambda frame, event, _: entered.add(Path(frame.f_code.co_filename)))
    try:
        [x], y = stream.store.views([torch.arange(3)], torch.Generator()), stream.store.view(torch.arange(3))
    finally:
        sys.setprofile(None)
    assert torch.equal(x, stream.train.x[:3]) and torch.equal(x, y)
    assert {path.name for path in entered if path.is_relative_to(ROOT / "cl_replay")} == {"store.py"}


def test_a_scale_is_that_of_all_chunks_together(monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_VALUES", 42)
    x = torch.randn(50, 2, 3).double() + torch.arange(50)[:, None, None] + 1e9
    scale, (std, mean) = Scale.of([x[:9], x[9:]]), torch.std_mean(x - 1e9, (0, 2), correction=0)
    assert [each - 1e9 for each in scale.mean] == pytest.approx(mean.tolist())
    assert (scale.std, scale.low, scale.high) == (pytest.approx(std.tolist()), x.min(), x.max())


def test_validation_has_every_class_and_is_never_trained_on(npz):
    stream, trained = tiny_stream(npz, validation=0.05), []
    model = fit(tiny_model(), stream, on("on_train_batch_start", lambda _, batch, __: trained.extend(batch.x)))
    assert sorted(torch.cat([test.y for test in stream.test]).tolist()) == list(range(6))
    held = {image.numpy().tobytes() for test in stream.test for image in test.x}
    whole = {image.tobytes() for image in np.load(npz)["x_train"].transpose(0, 3, 1, 2)}
    assert {image.numpy().tobytes() for image in trained} == whole - held
    buffered = [
        stream.train.x[start + kept] for start, kept in zip(stream.store.starts, model.memory.kept, strict=False)
    ]
    assert not held & {image.numpy().tobytes() for image in torch.cat(buffered)}
    assert stream.facts()["evaluated_on"] == "validation"


def test_class_order_follows_the_seed_or_the_list(npz):
    orders = [ready(tiny_stream(npz, seed=seed)).layout.classes for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert ready(tiny_stream(npz, num_tasks=2, class_order=[5, 0, 3, 1, 2])).layout.classes == [
        [5, 0, 3],
        [1, 2],
    ]
    assert ready(tiny_stream(npz, num_tasks=2, classes_per_task=2)).layout.classes == orders[0][:2]


def test_the_default_is_digits_in_five_tasks():
    stream = ready(TaskStream())
    assert len(stream.sizes) == 5
    assert sum(stream.sizes) + sum(len(test.y) for test in stream.test) == 1797


@pytest.mark.parametrize(("source", "folder"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_idx_files_through_torchvision(source, folder, tmp_path, monkeypatch):
    raw = tmp_path / folder / "raw"
    raw.mkdir(parents=True)
    labels = np.arange(10, dtype=np.uint8)
    for split in ("train", "t10k"):
        pixels = np.repeat(labels + 1, 28 * 28).tobytes()
        (raw / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4i", 2051, 10, 28, 28) + pixels)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, 10) + labels.tobytes())
    monkeypatch.setenv("CL_REPLAY_DATA", str(tmp_path))
    stream = ready(TaskStream(source, class_order=list(range(10)), pad_to=32))
    assert stream.layout.shape == [1, 32, 32]
    assert stream.train.x[:, 0, 2, 2].tolist() == list(range(1, 11))
    assert not stream.train.x[:, 0, 1].any()


@pytest.mark.parametrize("source", ["cifar10", "cifar100"])
def test_cifar_files_through_torchvision(source, tmp_path, monkeypatch):
    from torchvision.datasets import cifar

    kind = getattr(cifar, source.upper())
    folder = tmp_path / kind.base_folder
    folder.mkdir()
    red = np.repeat(np.array([[200, 0, 0]] * 4, dtype=np.uint8), 1024, axis=1)
    for name, _ in kind.train_list + kind.test_list:
        (folder / name).write_bytes(pickle.dumps({"data": red, "labels": [0, 1, 2, 3]}))
    (folder / kind.meta["filename"]).write_bytes(pickle.dumps({kind.meta["key"]: list("abcd")}))
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    monkeypatch.setenv("CL_REPLAY_DATA", str(tmp_path))
    stream = ready(TaskStream(source, class_order=["d", "a", "b", "c"]))
    assert stream.layout.classes == [[3, 0], [1, 2]]
    assert stream.train.x[0, :, 5, 5].tolist() == [200, 0, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_tasks": 7}, "7 tasks need 7 classes"),
        ({"num_tasks": 3, "classes_per_task": 5}, "data.classes_per_task: 3 tasks need 15 classes"),
        ({"num_tasks": 6}, "one class is always right"),
        ({"class_order": [0, 1, 9]}, "no class 9"),
        ({"class_order": [0, 1, 1]}, "twice"),
        ({"validation": 5}, "validation must be"),
        ({"classes_per_task": [2, 0]}, "classes_per_task must be"),
        ({"tasks": [[0, 1], []]}, "data.tasks"),
        ({"pad_to": 4}, "data.pad_to"),
        ({"augment": 0.5}, "data.augment takes a transform"),
        ({"blurry": 0.001, "scenario": "class"}, "moves no sample"),
    ],
)
def test_mistakes_are_named(npz, settings, message):
    with pytest.raises(UsageError, match=message):
        tiny_stream(npz, **settings).setup()


def test_arguments_for_an_object_that_is_made_already_are_refused():
    for settings in (
        {"source": [(np.ones(2), 0)], "source_args": {"a": 1}},
        {"benchmark": 1, "benchmark_args": {"a": 1}},
    ):
        with pytest.raises(UsageError, match="_args"):
            TaskStream(**settings).setup()


def test_the_same_bytes_in_another_shape_or_under_other_names_are_other_data():
    x, y = np.random.default_rng(0).integers(256, size=(20, 6, 8), dtype=np.uint8), np.arange(20) % 2
    np.savez("data.npz", x=x, y=y, classes=["cat", "dog"])
    model = fit(tiny_model(backbone=MLP([4])), first := tiny_stream("data.npz", num_tasks=1), RunFolder("run"))
    for change, named in (({"x": x.reshape(20, 8, 6)}, "shape"), ({"classes": ["dog", "cat"]}, "class names")):
        np.savez("data.npz", **{"x": x, "y": y, "classes": ["cat", "dog"]} | change)
        stream = ready(tiny_stream("data.npz", num_tasks=1))
        assert stream.fingerprint == model.stream.fingerprint and stream.source_form != first.source_form
        with pytest.raises(UsageError, match=f"in its {named}"):
            fit(tiny_model(backbone=MLP([4])), stream, ckpt_path="run/last.ckpt")
