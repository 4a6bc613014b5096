"""Every hash in the package. Stored runs hold their values, so none may ever be computed in another way."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def sha256(pieces: Iterable[Any]) -> str:
    """Returns the hexadecimal SHA-256 of the pieces in order.

    Each piece is bytes, or the path of a file to read.
    """
    total = hashlib.sha256()
    for piece in pieces:
        if isinstance(piece, Path):
            with piece.open("rb") as file:
                hashlib.file_digest(file, lambda: total)
        else:
            total.update(piece)
    return total.hexdigest()


def checksum(value: Any) -> str:
    """Returns a SHA-256 of tensors and JSON values, which may be nested in lists and dicts."""
    return sha256(_as_bytes(value))


def short_hash(content: bytes, size: int = 8) -> bytes:
    """Returns a hash of `size` bytes, for deriving a seed or for identifying one of many samples."""
    return hashlib.blake2b(content, digest_size=size).digest()


def crc(pieces: Iterable[Any]) -> int:
    """Returns the CRC-32 of the pieces in order.

    It is faster than `sha256`, but detects only accidental changes.
    """
    total = 0
    for piece in pieces:
        total = zlib.crc32(piece, total)
    return total


def _as_bytes(value: Any) -> Iterator[Any]:
    match value:
        case Tensor():
            yield f"{value.dtype}{list(value.shape)}".encode()
            if value.numel():
                yield value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
        case dict() | list() | tuple():
            yield b"["
            for item in value.items() if isinstance(value, dict) else value:
                yield from _as_bytes(item)
            yield b"]"
        case _:
            yield f"{json.dumps(value)},".encode()
