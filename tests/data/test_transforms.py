"""Any augmentation: the batched forms against torchvision's, seeding, refusals, and a run's identity."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from pretend_gpu import Gpu
from scipy.stats import ks_2samp
from support import (
    cli,
    fit,
    listed,
    load,
    printed_config,
    results,
    same_weights,
    saved_classes,
    tiny_model,
    tiny_stream,
)
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from cl_replay import Concurrent
from cl_replay.cli.parser import StreamCLI
from cl_replay.data import batched_transforms as batched
from cl_replay.data.transforms import Transforms
from cl_replay.errors import UsageError
from cl_replay.models import MLP
from cl_replay.training import RunFolder, extend

WRITTEN = """
- {class_path: RandomResizedCrop, init_args: {size: 8, scale: [0.2, 1]}}
- RandomHorizontalFlip
- class_path: RandomApply
  init_args:
    p: 0.8
    transforms:
      - {class_path: ColorJitter, init_args: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1}}
- {class_path: torchvision.transforms.v2.RandomGrayscale, init_args: {p: 0.2}}
"""
FLAG = "--data.augment=" + yaml.safe_dump(yaml.safe_load(WRITTEN), default_flow_style=True, width=999).strip()


def contrastive(v=v2):
    jitter = v.RandomApply([v.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8)
    return [v.RandomResizedCrop(8, scale=(0.2, 1.0)), v.RandomHorizontalFlip(), jitter, v.RandomGrayscale(0.2)]


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def images(dtype=torch.uint8, channels=3, count=24):
    x = torch.randint(256, (count, channels, 10, 14), generator=rng(), dtype=torch.uint8)
    return functional.to_dtype(x, dtype, scale=True)


def agree(ours, theirs):
    """Bytes may be rounded the other way."""
    theirs = torch.stack(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 if ours.is_floating_point() else 1)
    assert (ours.double() - theirs.double()).mean().abs() < 0.2


def from_all_generators(x):
    return x.roll((int(torch.randint(8, ())), random.randrange(8), np.random.randint(3)), (1, 2, 0))


class Shift:
    def __init__(self, by):
        self.steps = by + 1

    def __call__(self, x):
        return x.roll(self.steps, 2)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("channels", [1, 3])
def test_batched_forms_equal_torchvisions_functions(dtype, channels):
    x = images(dtype, channels)
    for name in ("brightness", "contrast", "saturation", "hue"):
        factors = torch.linspace(-0.5, 0.5, len(x)) + (name != "hue")
        theirs = getattr(functional, f"adjust_{name}")
        agree(batched.adjust(name, x, factors), [theirs(*pair) for pair in zip(x, factors.tolist(), strict=True)])
    boxes = batched.crop_boxes(v2.RandomResizedCrop(8), x.shape, rng())
    pairs = list(zip(x, torch.stack(boxes, 1).tolist(), strict=True))
    for size in ([10, 14], [4, 5], [16, 6]):
        agree(batched.resized_crop(x, boxes, size), [functional.resized_crop(a, *box, size) for a, box in pairs])
    agree(batched.erase(x, boxes, [1.0]), [functional.erase(a, *box, torch.ones(1, 1, 1)) for a, box in pairs])


@pytest.mark.parametrize(
    "make",
    [
        lambda v: v.RandomCrop((9, 14), padding=(1, 0, 3, 2), fill=7),
        lambda v: v.RandomCrop((10, 14), padding=2, padding_mode="reflect"),
        lambda v: v.RandomHorizontalFlip(0.3),
        lambda v: v.RandomResizedCrop((10, 14), scale=(0.2, 1)),
        lambda v: v.RandomResizedCrop((10, 14), scale=(0.6, 1), ratio=(0.6, 1)),  # Often no box fits.
        lambda v: v.RandomApply([v.ColorJitter(0.9, 0.9, 0.9, 0.3)], 0.8),
        lambda v: v.RandomGrayscale(0.3),
        lambda v: v.RandomErasing(0.7, scale=(0.1, 0.9), ratio=(0.5, 4), value=(1, 2, 3)),
    ],
)
def test_batched_forms_have_torchvisions_distribution(make):
    ramps = torch.stack([*torch.meshgrid(torch.arange(10) * 25, torch.arange(14) * 18, indexing="ij")])
    x = torch.cat([ramps.byte(), images()[0, :1]]).expand(500, -1, -1, -1)
    own = [Transforms(make(v), "") for v in (v1, v2)]
    assert all(each.is_batched for each in own)
    ours, step = own[1].on_batch(x, rng()), make(v2)
    assert torch.equal(ours, own[0].on_batch(x, rng()))
    theirs = torch.stack([step(image) for image in x])
    for measure in (lambda y: y[:, 0, 1, 1], lambda y: y[:, 1, -2, -3], lambda y: y.mean((1, 2, 3))):
        # In steps of four levels, so that rounding does not count.
        assert ks_2samp(*((measure(y.float()) + 0.3) // 4 for y in (ours, theirs)), method="asymp").pvalue > 1e-3


@pytest.mark.parametrize(
    "step",
    [
        v2.RandomCrop(8, pad_if_needed=True),
        v2.RandomResizedCrop(8, interpolation=v2.InterpolationMode.NEAREST),
        v2.RandomErasing(value="random"),
        v2.RandomApply([v2.RandomRotation(10)]),
        type("RandomHorizontalFlip", (v2.RandomHorizontalFlip,), {})(),
    ],
)
def test_what_the_batched_forms_lack_is_left_to_the_transform(step):
    assert not Transforms(step, "").is_batched


def test_the_batched_forms_do_not_wait_for_the_device():
    steps = [v2.RandomCrop(8, 2), *contrastive(), v2.RandomErasing()]
    augment, x, gpu = Transforms(steps, ""), images(), Gpu()
    with gpu.active():
        found = augment.on_batch(x.to(gpu.device, non_blocking=True), rng())
        assert not gpu.waits
        found = found.cpu()
    with torch.autocast("cpu"):
        assert torch.equal(found, augment.on_batch(x, rng()))


@pytest.mark.parametrize("augment", [contrastive(), from_all_generators, v1.RandomRotation(90)])
def test_each_sample_has_its_own_seeded_draw_and_the_data_stays_raw(npz, augment):
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    plain, ids = load(npz), torch.zeros(12, dtype=torch.long)
    before, stream = states(), load(npz, augment=augment)
    views = [stream.store.view(ids, rng(seed)) for seed in (0, 0, 1)]
    assert states() == before
    assert len(views[0].unique(dim=0)) > 8 and torch.equal(*views[:2]) and not torch.equal(*views[1:])
    assert torch.equal(stream.store.view(ids, None), plain.train.x[ids]) and stream.fingerprint == plain.fingerprint


@pytest.mark.parametrize("augment", [contrastive(v1), [v2.RandomRotation(20), from_all_generators]])
def test_a_resume_is_exact_and_needs_the_same_transforms(npz, augment):
    def run(augment, *callbacks, **flags):
        model = tiny_model(Concurrent(), {"batch_size": 32}, backbone=MLP([4]))
        return fit(model, tiny_stream(npz, num_tasks=2, classes_per_task=2, augment=augment), *callbacks, **flags)

    whole = run(augment)
    run(augment, RunFolder("run"), max_steps=6)
    with pytest.raises(UsageError, match=r"data\.augment"):
        run(augment[1:], ckpt_path="run/last.ckpt")
    assert same_weights(whole, run(augment, ckpt_path="run/last.ckpt"))
    assert not same_weights(whole, run(False))


def test_transforms_are_the_same_only_if_they_do_the_same():
    def different():
        return [
            *(v2.RandomCrop(8, padding) for padding in (1, (1, 2, 3, 4), (1, 3, 2, 4))),
            *(v2.RandomErasing(value=value) for value in (0, 1, "random")),
            *(v2.RandomApply([v2.ColorJitter(b)], p) for b, p in ((0.1, 0.5), (0.2, 0.5), (0.1, 0.6))),
            *(v1.RandomRotation(5, mode) for mode in (v1.InterpolationMode.NEAREST, v1.InterpolationMode.BILINEAR)),
            *(v2.RandomApply([v2.Lambda(Shift(by))]) for by in (1, 2)),
            *(make(by) for make in (Shift, lambda by: partial(torch.roll, shifts=by)) for by in (1, 2)),
            v2.AutoAugment(),
            v1.AutoAugment(v1.AutoAugmentPolicy.CIFAR10),
        ]

    first, second = ([Transforms(step, "").described for step in different()] for _ in range(2))
    assert first == second and len(set(map(str, first))) == len(first)
    assert all("object" not in own[0] for own in first[:11] + first[-2:])
    chain = {"class_path": "Compose", "init_args": {"transforms": yaml.safe_load(WRITTEN)}}
    spellings = (contrastive(), v2.Compose(contrastive()), yaml.safe_load(WRITTEN), chain)
    [text] = {yaml.safe_dump(Transforms(spelling, "").described) for spelling in spellings}
    assert Transforms(yaml.safe_load(text), "").described == yaml.safe_load(text)


@pytest.mark.parametrize(
    ("augment", "cause"),
    [
        (v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()]), "leave ToTensor out"),
        (v2.RandomApply([v2.Normalize([0.5], [0.5])]), "leave Normalize out"),
        (v2.ToDtype(torch.float32, scale=True), "changes the dtype"),
        (v2.RandomApply([v2.Resize(12)], p=1), r"shape \[3, 12, 12\]"),
        (v2.RandomCrop(32, padding=4), "RandomCrop fails"),
        (v2.FiveCrop(8), "not a tuple"),
        (lambda x, own=random.Random(0): x.roll(own.randrange(8), 1), "generator of its own"),
        (v2.RandomHorizontalFlip, "not its class"),
        ("RandomCorp", "RandomCrop"),
        ({"class_path": "RandomCrop", "size": 8}, "init_args"),
        ({"class_path": "RandomCrop", "init_args": {"side": 8}}, "side"),
    ],
)
def test_a_transform_that_cannot_serve_is_refused_before_training(npz, augment, cause):
    with pytest.raises(UsageError, match=f"data.augment.*{cause}"):
        load(npz, augment=augment)


def test_floats_keep_their_scale():
    np.savez("floats.npz", x=np.random.default_rng(0).normal(size=(20, 3, 8, 8)), y=np.arange(20) % 2)
    load("floats.npz", augment=v2.RandomCrop(8, 2))
    for augment, cause in ((v2.ColorJitter(0.1), "clip"), (lambda x: x / 255, "scale"), (lambda x: x * 9, "scale")):
        with pytest.raises(UsageError, match=cause):
            load("floats.npz", augment=augment)


def test_a_flag_a_config_and_python_give_one_run_that_can_be_extended(npz, config, capsys):
    first, second = saved_classes(npz, 0, 1, 2, 3), saved_classes(npz, 4, 5)
    quick = ["--data.num_tasks=1", "--model.learning.epochs=1"]
    cli("fit", "-c", config, f"--data.source={first}", *quick, FLAG, "--run_dir=flag")
    stream = tiny_stream(first, num_tasks=1, augment=v2.Compose(contrastive()))
    fit(tiny_model(Concurrent(), {"epochs": 1}), stream, RunFolder("python"))
    cli("fit", "--extend=python", f"--data.source={second}", "--run_dir=more")
    written = [results(run)["settings"]["data"]["init_args"]["augment"] for run in ("flag", "python", "more")]
    assert written[0] == written[1] == written[2] and len(written[0]) == 4
    assert None not in results("more")["matrix"][-1]
    assert StreamCLI("fit", "", ["-c", "flag/config.yaml"]).build("data").arguments()["augment"] == written[0]
    capsys.readouterr()
    assert printed_config(capsys, "--data.augment=true")["data"]["init_args"]["augment"] is True


def test_an_extension_asks_for_a_transform_that_was_not_stored(npz):
    first, second = saved_classes(npz, 0, 1), saved_classes(npz, 2, 3)
    fit(tiny_model(), tiny_stream(first, num_tasks=1, augment=Shift(1)), RunFolder("run"))
    with pytest.raises(UsageError, match=r"data\.augment was a Shift"):
        extend("run", second)
    assert None not in fit(*extend("run", second, augment=Shift(1))).history.matrix[-1]


def test_a_sweep_knows_transforms_by_what_they_are(config, capsys):
    def keys(*augments):
        variants = {f"v{number}": {"data.augment": augment} for number, augment in enumerate(augments)}
        Path("sweep.yaml").write_text(yaml.safe_dump({"base": config, "seeds": 1, "variants": variants}))
        return [name.rpartition("-")[2] for _, name in listed(capsys, "sweep.yaml")]

    def flip(p):
        return {"class_path": "torchvision.transforms.v2.RandomHorizontalFlip", "init_args": {"p": p}}

    found = keys("RandomHorizontalFlip", flip(0.4))
    assert len(set(found)) == 2 and keys([flip(0.5)]) == found[:1]


def test_a_transforms_code_counts_in_a_resume(npz, monkeypatch):
    Path("own_turn.py").write_text(code := "class Turn:\n    def __call__(self, x):\n        return x.flip(1)\n")
    monkeypatch.syspath_prepend(".")
    stream = partial(tiny_stream, npz, augment="own_turn.Turn")
    fit(tiny_model(backbone=MLP([4])), stream(), RunFolder("run"), max_steps=3)
    Path("own_turn.py").write_text(code.replace("flip(1)", "flip(-1)"))
    with pytest.raises(UsageError, match=r"data\.augment differ"):
        fit(tiny_model(backbone=MLP([4])), stream(), ckpt_path="run/last.ckpt")
