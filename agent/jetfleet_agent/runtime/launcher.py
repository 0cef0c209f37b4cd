"""The command line that starts the runtime under another interpreter."""

import hashlib
import importlib.util
import io
import json
import os
import zipfile
from functools import cache
from pathlib import Path

from jetfleet_agent.config import Config
from jetfleet_protocol.encoding import Value
from jetfleet_protocol.storage import write_atomically

PACKAGES = ("jetfleet_client", "jetfleet_runtime")
KERNELS = "jetfleet_runtime/cuda/kernels.ptx"
LEFT_EMPTY = "jetfleet_client/__init__.py"  # it imports NumPy, which the runtime may not have
ENTRY_POINT = "from jetfleet_runtime.main import main\nmain()\n"


class Runtime(Value):
    python: str
    backend: str


class Launcher:
    """Starts the runtime as a zipapp under -I, since the agent's site-packages would break the other Python's NumPy."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config

    def command(self, runtime: Runtime, action: str, argument: str) -> list[str]:
        settings = {
            "backend": runtime.backend,
            "root": str(self._config.host_root),
            "plugins": [str(path) for path in self._config.plugins],
            "site": self._config.site and str(self._config.site),
            "request_deadline_s": self._config.request_deadline_s,
            "overlap_bytes": _overlap_bytes(self._config),
            "kernels": kernels_digest(),
        }
        return [runtime.python, "-I", str(self._zipapp()), action, json.dumps(settings), argument]

    def _zipapp(self) -> Path:
        content = _zipapp_bytes()
        # Named by content, because a serving process from before an agent upgrade may still import from the old one.
        path = self._folder / f"runtime-{hashlib.sha256(content).hexdigest()[:12]}.pyz"
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content)
        return path


def _overlap_bytes(config: Config) -> int:
    if config.overlap_memory_mb is not None:
        return int(config.overlap_memory_mb * (1 << 20))
    return 0 if config.swap == "unload-first" else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 16


@cache
def kernels_digest() -> str:
    """Name this release's kernels, and the code that launches them."""
    ptx = package_folder("jetfleet_runtime").parent / KERNELS
    return hashlib.sha256(ptx.read_bytes() + ptx.with_suffix(".py").read_bytes()).hexdigest()[:16]


def child_environment() -> dict[str, str]:
    defaults = {"CUDA_MODULE_LOADING": "LAZY"}
    if os.uname().machine == "aarch64":
        # Without it NumPy 1.19.5, the last for Python 3.6, dies of an illegal instruction on a Nano.
        defaults["OPENBLAS_CORETYPE"] = "ARMV8"
    # Python 3.6 takes paths to be ASCII under systemd's empty locale.
    return {**defaults, **os.environ, "LC_ALL": "C.UTF-8"}


def package_folder(package: str) -> Path:
    """Find a package's folder without importing it."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(package)
    return Path(spec.origin).parent


@cache
def _zipapp_bytes() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(zipfile.ZipInfo("__main__.py"), ENTRY_POINT)
        for package in PACKAGES:
            folder = package_folder(package)
            for source in sorted(path for path in folder.rglob("*") if path.suffix in (".py", ".ptx")):
                name = str(source.relative_to(folder.parent))
                archive.writestr(zipfile.ZipInfo(name), b"" if name == LEFT_EMPTY else source.read_bytes())
    return buffer.getvalue()
