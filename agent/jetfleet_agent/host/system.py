"""Facts about the operating system and the board. `root` is where its /etc, /sys and /var are."""

import grp
import os
import re
import time
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from zoneinfo import ZoneInfoNotFoundError

import tzlocal

GPU_NODES = ("nvmap", "nvhost-ctrl", "nvhost-gpu", "nvgpu/igpu0/ctrl", "nvidiactl", "nvidia0", "dri/renderD128")
DPKG_LOCKS = ("var/lib/dpkg/lock-frontend", "var/lib/dpkg/lock")
OFFLINE_ZONE_C = -200


def read(path: Path) -> str:
    """Return a file's text, or nothing if it cannot be read.

    It is unbuffered, because some thermal zones always answer EAGAIN.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return os.read(descriptor, 4096).decode(errors="replace").strip("\0\n ")
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def boot_id() -> str:
    return read(Path("/proc/sys/kernel/random/boot_id"))


def available_memory_mb(root: Path) -> int:
    found = re.search(r"MemAvailable:\s*(\d+)", read(root / "proc/meminfo") or read(Path("/proc/meminfo")))
    if found is None:
        raise OSError("/proc/meminfo does not say how much memory is available")
    return int(found[1]) >> 10


def is_jetson(root: Path) -> bool:
    # Containers hide the device tree, but share the kernel.
    return (
        (root / "etc/nv_tegra_release").exists()
        or "nvidia,tegra" in read(root / "sys/firmware/devicetree/base/compatible")
        or "tegra" in read(root / "proc/sys/kernel/osrelease")
    )


def module_serial(root: Path) -> str | None:
    """Return the module's serial number, which is the one identity that survives a reflash."""
    serial = read(root / "sys/firmware/devicetree/base/serial-number")
    return serial if re.fullmatch(r"[A-Za-z0-9]{6,48}", serial) and serial.strip("0") else None


def in_container(root: Path) -> bool:
    return (root / ".dockerenv").exists() or (root / "run/.containerenv").exists()


def missing_groups(root: Path) -> list[str]:
    groups = set()
    for node in (root / "dev" / name for name in GPU_NODES):
        with suppress(OSError, KeyError):
            if not os.access(node, os.R_OK | os.W_OK):
                groups.add(grp.getgrgid(node.stat().st_gid).gr_name)
    return sorted(groups - {"root"})


def dpkg_is_running(root: Path) -> bool:
    """Only root may open dpkg's locks, but anyone can find them in /proc/locks."""
    inodes = set()
    for lock in DPKG_LOCKS:
        with suppress(OSError):
            found = (root / lock).stat()
            inodes.add(f"{os.major(found.st_dev):02x}:{os.minor(found.st_dev):02x}:{found.st_ino}")
    with suppress(OSError):
        return not inodes.isdisjoint(Path("/proc/locks").read_text().split())
    return False


def apt_asks_for_reboot(root: Path) -> bool:
    return (root / "run/reboot-required").exists()


def temperatures(root: Path) -> dict[str, float]:
    """Degrees Celsius by zone, without zones that are powered down or, like the PMIC, show a constant."""
    zones = {}
    for zone in root.glob("sys/class/thermal/thermal_zone*"):
        name = zone_name(read(zone / "type"))
        with suppress(ValueError):
            degrees = int(read(zone / "temp")) / 1000
            if name and not name.startswith("pmic") and degrees > OFFLINE_ZONE_C:
                zones[name] = degrees
    return zones


def zone_name(kind: str) -> str:
    """Name a thermal zone as jetson-stats does on every release: CPU-therm and cpu-thermal are both cpu."""
    return "thermal" if kind == "thermal-fan-est" else re.sub(r"[-_]therm(al)?$", "", kind.lower())


def local_time() -> datetime:
    time.tzset()  # the zone can be changed while the agent runs
    return datetime.now().astimezone()


def local_zone() -> str | None:
    return _zone_with(time.tzname)


@lru_cache(maxsize=1)
def _zone_with(_abbreviations: tuple[str, str]) -> str | None:
    """Read the zone's name again only when `local_time` has seen it change."""
    try:
        tzlocal.reload_localzone()
        return (tzlocal.get_localzone_name() or ("UTC" if time.tzname[0] == "UTC" else ""))[:64] or None
    except (ZoneInfoNotFoundError, ValueError, OSError):
        return None
