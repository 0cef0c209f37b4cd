"""Track the platform that the device plans for. A newly probed one is adopted only when that is safe."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from jetfleet_agent.config import Config
from jetfleet_agent.host import system
from jetfleet_agent.rules import upgrades
from jetfleet_agent.rules.steps import Serving
from jetfleet_agent.runtime.discovery import discover, remembered
from jetfleet_agent.runtime.launcher import Launcher
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox
from jetfleet_protocol.storage import write_atomically

log = logging.getLogger(__name__)

UNSETTLED_INTERVAL_S = 30  # the GPU can appear late in a boot, and a person may be mending things
COOLING_C = 5


class PlatformWatch:
    def __init__(self, layout: Layout, config: Config, launcher: Launcher, outbox: Outbox) -> None:
        self.on_probe: Callable[[], None] = lambda: None
        self.needs_reboot = False
        self._layout, self._config, self._launcher, self._outbox = layout, config, launcher, outbox
        self._last = remembered(layout.platform)
        self.probed = discover(launcher, config, self._last)
        self.adopted = self._last or self.probed
        self._probed_at = time.monotonic()
        self._lock = threading.Lock()  # guards the two counts, and `probed` with them
        self._doubts = self._doubts_answered = 0
        self._dpkg = self.hot = self._building = False
        self._examined_process: int | None = None

    @property
    def settled(self) -> bool:
        with self._lock:
            return self._doubts == self._doubts_answered

    def doubt(self) -> None:
        """Hold builds until a new probe has been taken."""
        with self._lock:
            self._doubts += 1

    def probe_if_due(self) -> None:
        """Probe the platform if it is in doubt or the interval has passed. This is slow, so the scheduler calls it."""
        interval = self._config.probe_interval_s
        if self.needs_reboot or not self.probed.platform.usable:
            interval = min(interval, UNSETTLED_INTERVAL_S)
        # Beside a build a probe may run out of memory, which would look like a broken platform and cancel the build.
        routine = time.monotonic() - self._probed_at > interval and not self._building
        if self._dpkg or (self.settled and not routine):
            return
        doubts = self._doubts  # a probe cannot answer a doubt that comes after it has begun
        probed = discover(self._launcher, self._config, self.adopted)
        if not system.dpkg_is_running(self._config.host_root):
            with self._lock:
                self.probed, self._probed_at, self._doubts_answered = probed, time.monotonic(), doubts
            self.on_probe()

    def review(self, serving: Serving | None) -> None:
        root = self._config.host_root
        self._dpkg = system.dpkg_is_running(root)
        if self._dpkg:
            self.doubt()
        if serving and serving.pid != self._examined_process:
            self._examined_process = serving.pid
            if serving.fingerprint != self.probed.platform.fingerprint:  # it may be the probe that is out of date
                self.doubt()
        if not self.settled:
            return
        old, new = self.adopted, self.probed
        self.needs_reboot = upgrades.needs_reboot(old.platform, new.platform, serving, system.apt_asks_for_reboot(root))
        if self.needs_reboot or new == self._last:
            return
        if new.platform.fingerprint != old.platform.fingerprint:
            changes = upgrades.differences(old.platform, new.platform)
            self._outbox.event("platform_changed", f"The platform changed: {changes}.")
        self.adopted = self._last = new
        with suppress(OSError):  # without this file, serving starts only after a probe
            write_atomically(self._layout.platform, new.model_dump_json().encode())

    def blocker(self, building: bool) -> str | None:
        """Return why no build may run now. Heat only keeps one from starting, since the board throttles itself."""
        self._building = building
        if self._dpkg:
            return "Waiting for apt or dpkg to finish."
        if not self.settled:
            return "Looking at what changed on the device."
        if self.needs_reboot:
            return "Waiting for a reboot: JetPack or TensorRT was upgraded."
        if building:
            return None
        if system.available_memory_mb(self._config.host_root) < self._config.min_free_memory_mb:
            return f"Waiting for {self._config.min_free_memory_mb} MiB of memory to come free."
        limit = self._config.max_build_temperature_c - COOLING_C * self.hot
        self.hot = max(system.temperatures(self._config.host_root).values(), default=limit) > limit
        return (
            f"Waiting for the board to cool to {self._config.max_build_temperature_c - COOLING_C:g} C."
            if self.hot
            else None
        )
