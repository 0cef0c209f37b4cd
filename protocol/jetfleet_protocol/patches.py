"""Make and apply patches. A patch is a compressed file, or its compressed difference from a similar file.

After MAGIC come blocks, in the file's order. A block is copied from the source, or else it is XORed with the source or
with nothing, split into one plane for each byte of its numbers, and each plane compressed. Retraining leaves sign and
exponent nearly alone, so those planes shrink even when every weight has changed.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import zstandard

from jetfleet_protocol.errors import BadMessage

MAGIC = b"JFP1"
BLOCK = struct.Struct("<BqI")  # planes, or 0 for a copy; offset in the source, or -1; length
PLANE = struct.Struct("<I")
MAX_BLOCK_BYTES = 1 << 20
WIDTHS = (1, 2, 4, 8)


class Piece(NamedTuple):
    length: int
    width: int | None  # of its numbers, in bytes, if that is known
    source_offset: int | None


def make_patch(file: IO[bytes], source: IO[bytes] | None, pieces: Iterable[Piece]) -> Iterator[bytes]:
    """Yield the blocks of a patch. The pieces must cover the file in order."""
    compressor = zstandard.ZstdCompressor(level=1)
    yield MAGIC
    for piece in pieces:
        for start in range(0, piece.length, MAX_BLOCK_BYTES):
            data = file.read(min(MAX_BLOCK_BYTES, piece.length - start))
            ways = {-1: data}
            if source and piece.source_offset is not None:
                old = _read_at(source, offset := piece.source_offset + start, len(data))
                if old == data:
                    yield BLOCK.pack(0, offset, len(data))
                    continue
                ways[offset] = _xor(data, old)
            widths = [width for width in {1, piece.width or 4} if len(data) % width == 0]
            yield min((_block(compressor, way, width, at) for at, way in ways.items() for width in widths), key=len)


def apply_patch(patch: IO[bytes], source: IO[bytes] | None, size: int) -> Iterator[bytes]:
    """Yield the blocks of the file, never more than `size` bytes. Only its digest tells whether they are right."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=8 * MAX_BLOCK_BYTES)
    try:
        _require(patch.read(len(MAGIC)) == MAGIC)
        while size:
            width, offset, length = BLOCK.unpack(patch.read(BLOCK.size))
            _require(0 < length <= min(size, MAX_BLOCK_BYTES))
            _require(width in WIDTHS or (width == 0 and offset >= 0))
            old = _read_at(source, offset, length) if offset >= 0 else None
            if old and not width:
                yield old
            else:
                data = _join_planes(decompressor, patch, width, length)
                yield _xor(data, old) if old else data
            size -= length
    except (struct.error, zstandard.ZstdError, ValueError, OverflowError):
        raise BadMessage("The patch is damaged, or made for another source.") from None


def _block(compressor: zstandard.ZstdCompressor, data: bytes, width: int, source_offset: int) -> bytes:
    planes = (compressor.compress(plane.tobytes()) for plane in np.frombuffer(data, np.uint8).reshape(-1, width).T)
    return BLOCK.pack(width, source_offset, len(data)) + b"".join(PLANE.pack(len(plane)) + plane for plane in planes)


def _join_planes(decompressor: zstandard.ZstdDecompressor, patch: IO[bytes], width: int, length: int) -> bytes:
    numbers = np.empty(length, np.uint8).reshape(-1, width)
    for column in range(width):
        (size,) = PLANE.unpack(patch.read(PLANE.size))
        _require(size <= 2 * MAX_BLOCK_BYTES)
        plane = decompressor.stream_reader(patch.read(size)).read(len(numbers))
        _require(len(plane) == len(numbers))
        numbers[:, column] = np.frombuffer(plane, np.uint8)
    return numbers.tobytes()


def _read_at(source: IO[bytes] | None, offset: int, length: int) -> bytes:
    if source is None or offset + length > source.seek(0, os.SEEK_END):
        raise ValueError
    source.seek(offset)
    return source.read(length)


def _xor(one: bytes, other: bytes) -> bytes:
    return (np.frombuffer(one, np.uint8) ^ np.frombuffer(other, np.uint8)).tobytes()


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError
