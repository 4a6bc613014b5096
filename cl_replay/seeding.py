"""Every random draw has its own seed, so no draw depends on what ran before it."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(seed: int, purpose: str, *position: int) -> int:
    digest = hashlib.blake2b(repr((seed, purpose, position)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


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
