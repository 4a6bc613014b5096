import random

import imagecorruptions
import numpy as np
import pytest
import torch
from support import tiny_stream

from cl_replay.data.corruptions import IMAGECORRUPTIONS, Corruption, corrupt
from cl_replay.data.tasks import Samples
from cl_replay.errors import UsageError


def images(channels=3, side=32, count=3):
    x = torch.randint(256, (count, channels, side, side), generator=torch.Generator().manual_seed(0))
    return Samples(x.to(torch.uint8), torch.arange(count) % 4)


def apply(samples, *names, seed=0):
    return corrupt(samples, [Corruption.parse(name) for name in names], seed, num_classes=4)


def random_state():
    _, keys, *rest = np.random.get_state()
    return keys.tobytes(), rest, random.getstate(), torch.get_rng_state().tolist()


def test_every_library_corruption_is_offered():
    assert sorted(IMAGECORRUPTIONS) == sorted(imagecorruptions.get_corruption_names("all"))


@pytest.mark.parametrize("name", [*IMAGECORRUPTIONS, "rotation", "color_swap"])
def test_same_bytes_in_any_order_and_no_global_state_touched(name):
    samples, before = images(), random_state()
    forward = apply(samples, name).x
    assert random_state() == before
    np.random.seed(1)
    backward = apply(samples.take(torch.tensor([2, 1, 0])), name).x
    assert torch.equal(forward, backward.flip(0))
    assert not torch.equal(forward, samples.x)


@pytest.mark.parametrize("name", ["glass_blur", "impulse_noise", "gaussian_noise", "rotation", "color_swap"])
def test_the_seed_matters(name):
    assert not torch.equal(apply(images(), name).x, apply(images(), name, seed=1).x)


def test_a_chain_at_a_severity_equals_the_library():
    image = images().x[0].permute(1, 2, 0).numpy()
    expected = imagecorruptions.corrupt(imagecorruptions.corrupt(image, 2, "gaussian_blur"), 3, "pixelate")
    assert (apply(images(), "gaussian_blur:2", "pixelate").x[0].permute(1, 2, 0).numpy() == expected).all()


@pytest.mark.parametrize("name", ["fog", "rotation"])
def test_small_grey_images_keep_their_shape(name):
    samples = images(channels=1, side=8)
    changed = apply(samples, name).x
    assert (changed.shape, changed.dtype) == (samples.x.shape, torch.uint8)
    assert not torch.equal(changed, samples.x)


def test_color_swap_permutes_the_channels_of_a_share_of_pixels():
    clean, swapped = images().x, apply(images(), "color_swap:0.3").x
    assert torch.equal(clean.sort(1).values, swapped.sort(1).values)
    assert (clean != swapped).any(1).float().mean() == pytest.approx(0.3, abs=0.03)
    with pytest.raises(UsageError, match="needs RGB"):
        apply(images(channels=1), "color_swap")


def test_label_noise_changes_its_share_in_any_order():
    samples = images(side=2, count=2000)
    noisy = apply(samples, "label_noise:0.3").y
    assert (noisy != samples.y).float().mean() == pytest.approx(0.3, abs=0.03)
    assert torch.equal(apply(samples.take(torch.arange(2000).flip(0)), "label_noise:0.3").y.flip(0), noisy)


@pytest.mark.parametrize("corrupt_test", [True, False])
def test_only_the_named_task_changes_and_never_its_test_labels(npz, corrupt_test):
    clean = tiny_stream(npz)
    stream = tiny_stream(npz, corruptions={1: ["rotation", "label_noise:1"]}, corrupt_test=corrupt_test)
    clean.setup(), stream.setup()
    assert torch.equal((clean.train.x != stream.train.x).flatten(1).any(1), clean.store.task_ids == 1)
    assert torch.equal(clean.train.y != stream.train.y, clean.store.task_ids == 1)
    assert set(stream.labels(1).tolist()) == {2, 3}
    assert torch.equal(clean.test[1].y, stream.test[1].y)
    assert torch.equal(clean.test[1].x, stream.test[1].x) != corrupt_test
