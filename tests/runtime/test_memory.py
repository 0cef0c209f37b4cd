"""What is done for a GPU that shares the system's memory."""

import os
import subprocess
from contextlib import closing

import pytest

from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.storage import write_atomically
from jetfleet_runtime.cuda import base
from jetfleet_runtime.cuda.base import Budget, Buffer, DeviceMemory, PinnedMemory


class CountingCuda:
    pinned = 0

    def allocate(self, size):
        return DeviceMemory(1, lambda: None)

    def allocate_pinned(self, size):
        self.pinned += size
        return PinnedMemory(memoryview(bytearray(size)), None, lambda: setattr(self, "pinned", self.pinned - size))

    def upload(self, device, host, size):
        assert size <= len(host.view)

    def borrow(self, memory):
        return PinnedMemory(memory, None, lambda: None)


def test_pinned_memory_stays_within_its_budget(monkeypatch):
    monkeypatch.setattr(base, "PINNED", Budget(100))
    cuda = CountingCuda()
    first, second = Buffer(cuda), Buffer(cuda)
    first.upload(bytes(70))
    second.upload(bytes(70))
    assert cuda.pinned == 70
    first.free()
    second.upload(bytes(90))
    assert cuda.pinned == 90


def test_model_files_leave_the_page_cache(tmp_path):
    (layout := Layout(tmp_path)).create()
    write_atomically(path := layout.files / ("a" * 64), os.urandom(1 << 20))

    def cached_pages():
        return int(subprocess.check_output(["fincore", "--noheadings", "--output", "PAGES", path]))

    if subprocess.check_output(["stat", "-fc", "%T", path]).strip() == b"tmpfs":
        pytest.skip("a folder in memory has no page cache to drop")
    assert cached_pages() > 0
    with closing(Database(layout.database)) as database:
        Cache(layout, database).drop_from_page_cache()
    assert cached_pages() == 0


def test_a_buffer_that_cannot_grow_keeps_the_memory_that_other_requests_use(monkeypatch):
    buffer = Buffer(cuda := CountingCuda())
    buffer.reserve(70)
    monkeypatch.setattr(cuda, "allocate", lambda size: bytearray(1 << 62))
    with pytest.raises(MemoryError):
        buffer.reserve(90)
    assert (buffer.device.address, buffer.capacity) == (1, 70)
