"""Ways to do harm: to a process's clock and progress, and to its disk."""

import fcntl
import os
import shutil
import struct
import subprocess
import time
from contextlib import suppress

import psutil

from tests.support.fleet import wait_for
from tests.support.needs import ROOT, skip_for_want_of

EXT4_SHUTDOWN, WITHOUT_FLUSHING = 0x8004587D, 2


def kill_runtime(device):
    for action in ("build", "run"):
        for process in device.runtime_processes(action):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    device.kill_serving()


class Shim:
    """Steers shim.c in one daemon and its children."""

    def __init__(self, daemon, folder, trace=False):
        if not shutil.which("gcc"):
            skip_for_want_of("gcc")
        if not (library := folder / "shim.so").exists():
            subprocess.run(
                ["gcc", "-shared", "-fPIC", "-O", "-o", library, ROOT / "tests/support/shim.c", "-ldl"], check=True
            )
        self._controls, self.trace = daemon.log_path.with_suffix(".shim"), daemon.log_path.with_suffix(".trace")
        self._controls.write_bytes(bytes(256))
        daemon.variables |= {"LD_PRELOAD": str(library), "SHIM": str(self._controls)}
        daemon.variables |= {"SHIM_TRACE": str(self.trace)} if trace else {}

    def set_clock(self, to=None):
        self._write(0, struct.pack("q", 0 if to is None else round(to - time.time())))

    def stop_at(self, pattern, nth=1):
        """The pattern is held against: call, tab, path, tab, and for a rename its source."""
        self._write(12, struct.pack("i240s", 0, pattern.encode()))
        self._write(8, struct.pack("i", nth))

    def stopped(self, what):
        process = psutil.Process(wait_for(lambda: struct.unpack_from("i", self._controls.read_bytes(), 12)[0], what))
        wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
        return process

    def _write(self, offset, data):
        with self._controls.open("r+b") as file:
            file.seek(offset)
            file.write(data)


class Disk:
    """A small ext4 file system of its own, which can fill up, refuse writes, and lose power."""

    def __init__(self, path, megabytes=400):
        self.path, self._image = path, path.with_suffix(".img")
        self._megabytes = megabytes

    def __enter__(self):
        self.path.mkdir()
        with self._image.open("wb") as image:
            image.truncate(self._megabytes << 20)
        try:
            subprocess.run(["mkfs.ext4", "-q", "-m", "0", self._image], check=True, capture_output=True)
            self._mount()
        except (OSError, subprocess.CalledProcessError):
            skip_for_want_of("root and a loop device, for a disk of the test's own")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)
        self._image.unlink()

    def fill(self, leave_mb=0):
        """It may be called again, to take what has come free."""
        with suppress(OSError), (self.path / "filler").open("ab", buffering=0) as filler:
            if (size := shutil.disk_usage(self.path).free - ((leave_mb + 2) << 20)) > 0:
                os.posix_fallocate(filler.fileno(), filler.tell(), size)
            while not leave_mb:
                filler.write(bytes(1024))

    def empty(self):
        (self.path / "filler").unlink()
        subprocess.run(["sync", self.path], check=True)  # or a power cut would bring it back

    def set_read_only(self, on):
        """Immutable, because a remount is refused while files are open; this stops writes to those too."""
        paths = [path for path in self.path.rglob("*") if not path.is_symlink() and (path.is_file() or path.is_dir())]
        subprocess.run(["chattr", "-f", "+i" if on else "-i", *paths], check=False)

    def lose_power(self, end_processes):
        """Whatever has not been synced is gone."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, EXT4_SHUTDOWN, struct.pack("I", WITHOUT_FLUSHING))
        finally:
            os.close(descriptor)
        end_processes()
        wait_for(
            lambda: subprocess.run(["umount", self.path], capture_output=True).returncode == 0, "the disk to be free"
        )
        # A mount namespace that another test has made meanwhile keeps the dead file system, and so this image, in use.
        subprocess.run(["cp", "--sparse=always", self._image, copy := self._image.with_suffix(".new")], check=True)
        copy.replace(self._image)
        self._mount()

    def _mount(self):
        subprocess.run(["mount", "-o", "loop", self._image, self.path], check=True, capture_output=True)
