"""Files through which the runs of a sweep hand each other finished work, each named by all that the work reads."""

import hashlib
import json
import pickle
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def file_for(folder: Path, inputs: Any) -> Path:
    return folder / checksum([_code(), inputs])


def checksum(value: Any) -> str:
    """A digest of tensors and JSON values, in any lists and dicts."""
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(piece)
    return digest.hexdigest()


def read(file: Path) -> dict[str, Any] | None:
    try:
        return torch.load(file, "cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        return None


def write(file: Path, outcome: dict[str, Any]) -> None:
    """A full disk only means that the other runs do the work too."""
    partial = file.with_suffix(f".{uuid.uuid4().hex}")  # Another run may be writing the same file.
    with suppress(OSError, RuntimeError):
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            torch.save(outcome, partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{list(value.shape)}".encode()
        if value.numel():
            yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
    elif isinstance(value, dict | list | tuple):
        yield b"["
        for item in value.items() if isinstance(value, dict) else value:
            yield from _pieces(item)
        yield b"]"
    else:
        yield f"{json.dumps(value)},".encode()


@cache
def _code() -> str:
    """A folder may outlast an upgrade, or an edit of this package."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py")))
    return f"{hashlib.sha256(sources).hexdigest()} {torch.__version__} {torch.backends.cpu.get_cpu_capability()}"
