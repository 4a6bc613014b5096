"""Every random draw has its own seed, so no draw depends on what ran before it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from cl_replay.common.hashing import short_hash


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    return int.from_bytes(short_hash(repr((seed, purpose, position)).encode()), "little") >> 1


def generator(seed: int, purpose: str, *position: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, purpose, *position))


def resolve_seed(seed: int | None) -> int:
    """The given seed, or else the one last passed to `seed_everything` or `torch.manual_seed`."""
    return torch.initial_seed() if seed is None else seed


@contextmanager
def seeded(seed: int, purpose: str, *position: int) -> Iterator[None]:
    """Seed torch's global CPU generator for code that takes no generator, and put it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose, *position))
        yield


def generator_states() -> list[Any]:
    """Returns the states of the global generators of Python, NumPy, torch and any GPUs, as plain data."""
    kind, keys, *rest = np.random.get_state()
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [random.getstate(), [kind, np.asarray(keys).tolist(), *rest], torch.get_rng_state(), gpus]


def set_generator_states(states: list[Any]) -> None:
    python, numpy, cpu, gpus = states
    random.setstate(python)
    np.random.set_state(tuple(numpy))
    torch.set_rng_state(cpu)
    torch.cuda.set_rng_state_all(gpus[: torch.cuda.device_count()])


@contextmanager
def isolated(seed: int) -> Iterator[None]:
    """Like `seeded`, but for all global generators, since a user's code may draw from any of them."""
    before = generator_states()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    try:
        yield
    finally:
        set_generator_states(before)


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds torch's global generators on the CPU and on this device, which dropout draws from."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
