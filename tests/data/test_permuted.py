"""A permuted stream holds its samples once, and gives what a copy for each task would."""

import zlib

import numpy as np
import pytest
import torch
from pretend_gpu import Gpu, tagged
from support import fit, same_weights, tiny_model, tiny_stream
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cl_replay.common.seeding import generator
from cl_replay.data import TaskStream, storage
from cl_replay.data.tasks import Samples
from cl_replay.models import MLP
from cl_replay.replay.buffers import Reservoir
from cl_replay.replay.strategies import Concurrent
from cl_replay.training import RunFolder


def permuted(source, **settings):
    stream = tiny_stream(source, kind="permuted", **settings)
    stream.setup()
    return stream


def by_hand(x, tasks=3):
    """A copy of `x` for each task, made with NumPy."""
    flat = x.numpy().reshape(*x.shape[:2], -1) if x.ndim == 4 else x.numpy()
    orders = [torch.randperm(flat.shape[-1], generator=generator(0, "permutation", t)) for t in range(1, tasks)]
    return [x, *(torch.tensor(flat.take(order.numpy(), -1).reshape(x.shape)) for order in orders)]


@pytest.mark.parametrize(("shape", "axes"), [((3, 4, 5), "NCHW"), ((2, 9), "NCL"), ((7,), "NF")])
def test_samples_fingerprint_and_standardisation_are_those_of_copies(shape, axes, monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_VALUES", 100)
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(60, *shape)), y=np.arange(60) % 2)
    stream, alone = permuted("data.npz", axes=axes), permuted("data.npz", axes=axes, num_tasks=1)
    train, tests = torch.cat(by_hand(alone.train.x[:])), by_hand(alone.test[0].x[:])
    rows = torch.randperm(len(train))
    assert torch.equal(stream.store.view(rows), train[rows])
    assert all(torch.equal(test.x[:], x) for test, x in zip(stream.test, tests, strict=True))
    parts = [train, stream.train.y, stream.store.task_ids, *(part for x in tests for part in (x, alone.test[0].y))]
    assert stream.fingerprint == f"{zlib.crc32(b''.join(part.numpy().tobytes() for part in parts)):08x}"
    assert stream.layout.mean == pytest.approx(
        train[: stream.sizes[0]].double().transpose(0, 1).flatten(1).mean(1).tolist()
    )


def test_a_corruption_changes_its_own_task_alone(npz):
    clean, stream = permuted(npz, num_tasks=4), permuted(npz, num_tasks=4, corruptions={2: "color_swap"})
    pairs = zip(clean.train.x[:].chunk(4), stream.train.x.chunk(4), strict=True)
    assert [torch.equal(*pair) for pair in pairs] == [True, True, False, True]


def test_rows_are_indexed_as_a_tensors_are(npz):
    x, whole = permuted(npz).train.x, torch.cat(by_hand(permuted(npz, num_tasks=1).train.x[:]))
    assert (len(x), x.shape, x.dtype) == (360, whole.shape, whole.dtype)
    masks_and_tables = torch.arange(360) % 3 == 0, torch.tensor([[130], [250]])
    for index in (-1, slice(5, 300, 7), slice(0), slice(None), [200, 3], np.array([250, 1]), *masks_and_tables):
        assert torch.equal(x[index], whole[index])


@pytest.mark.parametrize("frozen", [False, True])
def test_a_run_is_that_of_copies(npz, frozen):
    copies = permuted(npz)
    copies.store.train = Samples(copies.train.x[:], copies.train.y)
    copies.store.test = [Samples(x[:], y) for x, y in copies.test]
    streams = {"shared": permuted(npz), "copies": copies}
    first, second = (
        fit(tiny_model(Concurrent(), {"epochs": 1}, freeze_backbone=frozen), own, RunFolder(name))
        for name, own in streams.items()
    )
    assert same_weights(first, second) and first.history.matrix == second.history.matrix
    assert torch.equal(first(streams["shared"].test[2].x[:], 2), second(copies.test[2].x, 2))
    kept, expected = (torch.load(f"{name}/memory.pt") for name in streams)
    assert all(torch.equal(kept[key], expected[key]) for key in ("x", "y"))
    assert same_weights(kept["seen"], expected["seen"])
    assert kept["increments"] == expected["increments"]


class PeakOfBytes(TorchDispatchMode):
    """The most memory that torch's results of dtype uint8, which here are the images, take at one time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and x.dtype == torch.uint8:
                self.live[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
        self.live = {key: size for key, size in self.live.items() if not key.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return result


def test_no_step_of_a_run_holds_a_copy_for_each_task(monkeypatch):
    monkeypatch.setattr(storage, "CHUNK_VALUES", 2**14)
    x, y = np.random.default_rng(0).integers(256, size=(2, 40, 32, 32), dtype=np.uint8), np.arange(40) % 2
    np.savez("data.npz", x_train=x[0], y_train=y, x_test=x[1], y_test=y)
    monkeypatch.setattr("cl_replay.training.classification.features.SHARD", 16)
    monkeypatch.setattr("cl_replay.data.scales.MOST_VALUES", 2**14)
    model = tiny_model(Concurrent(), {"epochs": 1}, backbone=MLP([4]), buffer=Reservoir(2), freeze_backbone=True)
    with PeakOfBytes() as images:
        fit(model, TaskStream("data.npz", 12, "permuted", seed=0), RunFolder("run"))
    # Reading takes two copies of both splits. A copy of just one split for each task would take six more.
    assert x.nbytes <= images.peak < 4 * x.nbytes


def test_the_shared_samples_move_to_a_gpu_that_could_not_hold_the_copies(npz):
    stream, rows = permuted(npz, num_tasks=20), torch.tensor([2000, 3, 700])
    expected = stream.store.view(rows)
    with Gpu(free_bytes=stream.train.x[:].nbytes).active() as gpu:
        stream.store.to(gpu.device)
        rows = rows.to(gpu.device)
        gpu.waits.clear()
        x = stream.store.view(rows)
        assert tagged(x) and tagged(stream.store.task_ids) and not gpu.waits
        assert torch.equal(x.cpu(), expected)
        model, small = tiny_model(Concurrent(), {"epochs": 1, "batch_size": 200}), permuted(npz, num_tasks=2)
        fit(model, small, RunFolder("run"), **gpu.trainer_flags())
