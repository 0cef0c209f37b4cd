"""Report the device's status to the server and to `jetfleet-agent status`, and record its telemetry."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jetfleet_agent.answers.summaries import Summaries
from jetfleet_agent.config import Config
from jetfleet_agent.host.doctor import gather_facts
from jetfleet_agent.host.system import local_zone
from jetfleet_agent.jobs.schedule import Jobs
from jetfleet_agent.operations.follower import capabilities as operation_capabilities
from jetfleet_agent.remote.requests import Requests
from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.rules.diagnosis import diagnose
from jetfleet_agent.rules.reporting import ReportedHealth, loads, paced
from jetfleet_agent.rules.steps import Serving
from jetfleet_agent.runtime.watch import PlatformWatch
from jetfleet_agent.sensors.sampler import Sampler
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.snapshot import Snapshot
from jetfleet_protocol import capabilities
from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.messages import SHORT, Desired, Report
from jetfleet_protocol.operations import OperationStatus
from jetfleet_protocol.program import installed_version
from jetfleet_protocol.status import CacheStatus, ModelStatus
from jetfleet_protocol.telemetry import TELEMETRY

CAPABILITIES = (*Requests.ACTIONS, "rebuild", "phases", "jobs", "gates", "shadow", *capabilities.CAPABILITIES)


class Reporter:
    def __init__(
        self,
        layout: Layout,
        config: Config,
        device: str,
        watch: PlatformWatch,
        summaries: Summaries,
        jobs: Jobs,
        outbox: Outbox,
        uplink: Uplink,
        database: Database,
    ) -> None:
        self._layout, self._config, self._device = layout, config, device
        self._watch, self._summaries, self._jobs, self._outbox, self._uplink = watch, summaries, jobs, outbox, uplink
        self.local_url: str | None = None
        self.is_clone = False
        self.kernel_problem: Callable[[], str | None] = lambda: None
        self._database = database
        self.sampler = Sampler(config.host_root, layout.root)
        self._models: dict[str, ModelStatus] = {}
        self._lock = threading.Lock()  # guards what is gathered for the next sample: `_usages` and `_built`
        self._usages: list[dict[str, Any]] = []
        self._sampled_at, self._built = time.monotonic(), False
        self._version = installed_version()
        self._capabilities = (*CAPABILITIES, *[CAPTURE] * config.capture, *operation_capabilities(config))
        self._crashes: dict[str, int] = {}
        self._reported: dict[str, ReportedHealth] = {}
        self._written: Snapshot | None = None

    @property
    def online(self) -> bool:
        return self._uplink.session is not None

    @property
    def answered(self) -> bool:
        """Whether it is online, and the server itself has answered this run of the agent."""
        return self.online and self._uplink.clock_error_s is not None

    def report(
        self,
        desired: Desired | None,
        models: dict[str, ModelStatus],
        cache: CacheStatus,
        operations: dict[str, OperationStatus],
    ) -> None:
        watch, uplink, self._models = self._watch, self._uplink, models
        with self._lock:
            self._built |= any(
                m.update and m.update.state in ("building", "checking", "scoring") for m in models.values()
            )
        facts = gather_facts(self._config.host_root, self._layout.root, watch.probed)
        facts = replace(
            facts,
            clock_error_s=uplink.clock_error_s,
            needs_reboot=watch.needs_reboot,
            clone_of=self._device if self.is_clone or uplink.stays_away else None,
            kernel_problem=self.kernel_problem(),
            volatile=self._database.in_memory,
            newer_database=self._database.newer,
        )
        self._reported = paced(models, desired, self._reported, time.monotonic())
        report = Report(
            agent_version=self._version,
            capabilities=self._capabilities,
            position=desired.position if desired else None,
            platform=watch.adopted.platform,
            models={name: s.model_copy(update={"health": self._reported[name].health}) for name, s in models.items()},
            findings=diagnose(facts),
            needs_reboot=watch.needs_reboot,
            cache=cache,
            jobs=self._jobs.statuses(),
            operations=operations,
            zone=local_zone(),
            local_url=self.local_url,
            trusted_keys=tuple(key[:SHORT] for key in uplink.trusted_keys),
            trust=uplink.trust,
            revocations=uplink.revocations.digest,
        )
        uplink.announce(report)
        snapshot = Snapshot(id=self._device, connected=self.online, broker_error=uplink.last_error, report=report)
        if snapshot != self._written:
            with suppress(OSError):  # a full disk is reported above
                snapshot.write(self._layout)
                self._written = snapshot

    def note_crashes(self, serving: Serving | None) -> None:
        for name, loaded in serving.models.items() if serving else ():
            if loaded.crashes > self._crashes.setdefault(loaded.build, loaded.crashes):
                self._crashes[loaded.build] = loaded.crashes
                ended = "hung" if loaded.hung else "died"
                text = f"The serving process {ended} while running {name}:{loaded.version}, and was started again."
                self._outbox.event("crashed", text, model=name, version=loaded.version)

    def sample(self) -> None:
        sample = self.sampler.sample()
        self._summarise()
        with self._lock:
            usages, built, since = self._usages, self._built, self._sampled_at
            self._usages, self._built, self._sampled_at = [], False, time.monotonic()
        more = {"models": loads(self._models, usages, self._sampled_at - since), "building": built or None}
        self._outbox.append(TELEMETRY, sample.model_copy(update=more).model_dump(exclude_defaults=True))

    def summarise_usage(self) -> None:
        """Store the usage so far. Call it before the serving process or the agent ends."""
        self._summarise()
        self._outbox.flush()

    def _summarise(self) -> None:
        self._jobs.summarise()
        usages = self._summaries.summarise()
        with self._lock:
            self._usages += usages
