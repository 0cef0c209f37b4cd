"""What this interpreter can run, and the fingerprint that engines are filed under."""

import hashlib
import json
import os
import platform
import re
from typing import Any, Dict, NamedTuple, Optional

from jetfleet_runtime.backend import Backend, Settings
from jetfleet_runtime.cpu import CpuBackend
from jetfleet_runtime.faults import BROKEN_PLATFORM, Fault
from jetfleet_runtime.trt.backend import TensorRtBackend

# Memory size is left out because it drifts between boots, and the interpreter because plans do not depend on it.
FINGERPRINTED = (
    "backend",
    "version",
    "library_version",
    "gpu",
    "compute_capability",
    "sm_count",
    "module",
    "l4t",
    "machine",
    "plugins",
)


class Probed(NamedTuple):
    facts: Dict[str, Any]
    backend: Optional[Backend]

    def working_backend(self) -> Backend:
        if self.backend is None or self.facts["problems"]:
            raise Fault(BROKEN_PLATFORM, " ".join(self.facts["problems"].values()))
        return self.backend


def probe(settings: Settings) -> Probed:
    facts: Dict[str, Any] = {
        "backend": settings.backend,
        "module": _read(settings.root, "sys/firmware/devicetree/base/model").strip("\0\n ") or None,
        "l4t": l4t_release(settings.root),
        "machine": platform.machine(),
        "python": platform.python_version(),
    }
    backend: Optional[Backend] = None
    try:
        backend = TensorRtBackend(settings.plugins) if settings.backend == "tensorrt" else CpuBackend()
        facts.update(backend.describe())
    except Fault as fault:
        facts["problems"] = {fault.kind: str(fault)}
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == settings.backend
        facts["problems"] = {"missing" if missing else "import_failed": "{}: {}".format(type(error).__name__, error)}
    identity = [facts.get(name) for name in FINGERPRINTED] + [sorted(facts["problems"])]
    facts["fingerprint"] = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]
    return Probed(facts, backend)


def l4t_release(root: str) -> Optional[str]:
    found = re.match(r"# R(\d+) .*?REVISION: ([\d.]+)", _read(root, "etc/nv_tegra_release"))
    if found:
        return ".".join(found.groups())
    if "nvidia,tegra" not in _read(root, "sys/firmware/devicetree/base/compatible"):
        return None
    found = re.search(
        r"^Package: nvidia-l4t-core\n(?:.+\n)*?Version: ([\d.]+)", _read(root, "var/lib/dpkg/status"), re.M
    )
    return found.group(1) if found else None


def _read(root: str, path: str) -> str:
    try:
        with open(os.path.join(root, path), encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""
