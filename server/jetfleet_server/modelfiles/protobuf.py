"""Walking protobuf fields in place, so that a file of any size costs no memory."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

VARINT, BYTES = 0, 2
FIXED_WIDTHS = {1: 8, 5: 4}

Buffer = bytes | mmap.mmap


class Malformed(Exception):
    pass


class Cut(Malformed):
    def __init__(self, needed: int) -> None:
        self.needed = needed


class Field(NamedTuple):
    number: int
    kind: int
    value: int  # of a varint
    start: int
    end: int


@contextmanager
def mapped(path: Path) -> Iterator[Buffer]:
    if not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        yield content


def fields(content: Buffer, start: int, end: int) -> Iterator[Field]:
    while start < end:
        tag, start = _varint(content, start, end)
        number, kind, value, length = tag >> 3, tag & 7, 0, 0
        if not number or kind not in (VARINT, BYTES, *FIXED_WIDTHS):
            raise Malformed
        if kind == VARINT:
            value, start = _varint(content, start, end)
        elif kind == BYTES:
            length, start = _varint(content, start, end)
        else:
            length = FIXED_WIDTHS[kind]
        if start + length > end:
            raise Cut(start + length)
        yield Field(number, kind, value, start, start + length)
        start += length


def _varint(content: Buffer, at: int, end: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            raise Cut(at + 1)
        byte, at = content[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, at
    raise Malformed
