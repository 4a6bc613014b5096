import gc
import logging
import os

import numpy as np
import pytest
import torch
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", OMP_NUM_THREADS="1")
torch.set_num_threads(1)
gc.set_threshold(50_000, 20, 100)  # A full collection walks all that the libraries have made.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PL_GLOBAL_SEED", raising=False)  # An earlier command has set it, and DDP would use it.
    if not request.node.get_closest_marker("real_data"):
        monkeypatch.setenv("CL_REPLAY_DATA", str(tmp_path / ".data"))
    monkeypatch.setattr(
        "cl_replay.training.trainer.pacing.WORK_PER_WRITE", 0
    )  # So that a kill in any epoch resumes there.
    if not request.node.get_closest_marker("counts_flops"):
        # Counting takes a third of a tiny run's time.
        monkeypatch.setattr("cl_replay.training.flops.FlopMeter.try_on", lambda meter, network: meter._add(None))
    # statsmodels and each Hugging Face Trainer ask for a full collection, which takes seconds late in the suite.
    monkeypatch.setattr(gc, "collect", lambda generation=2: 0)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # No test cuts the power.
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    """Six classes of noisy 8 x 8 RGB patterns, sorted by class: 20 to train on and 7 to test on of each."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(90, 165, (6, 8, 8, 3))
    arrays = {}
    for split, count in (("train", 20), ("test", 7)):
        y = np.repeat(np.arange(6), count)
        arrays[f"x_{split}"] = (patterns[y] + rng.integers(-90, 90, (len(y), 8, 8, 3))).astype(np.uint8)
        arrays[f"y_{split}"] = y
    path = tmp_path_factory.mktemp("data") / "patterns.npz"
    np.savez(path, **arrays)
    return str(path)


@pytest.fixture
def config(npz, tmp_path):
    """A hybrid run of three tasks that takes a fraction of a second."""
    path = tmp_path / "tiny.yaml"
    path.write_text(f"""
model:
  replay:
    class_path: Hybrid
    init_args: {{threshold: 1.0, max_reviews: 1}}
  backbone: support.TinyNet
  buffer:
    class_path: PerClass
    init_args: {{samples: 4}}
  learning: {{epochs: 2, batch_size: 16}}
  review: {{epochs: 2, batch_size: 4}}
data:
  source: {npz}
  num_tasks: 3
trainer:
  accelerator: cpu
""")
    return str(path)
