"""The server's rollout code on a real database, with devices that run the agent's real planner and no engines."""

import time
from datetime import datetime, timezone

from sqlmodel import select

from jetfleet_agent.reporter import CAPABILITIES
from jetfleet_agent.rules.failures import Backoff, failure
from jetfleet_agent.rules.planner import plan
from jetfleet_agent.rules.steps import Activate, Build, Deactivate, Download, Loaded, Observed, Serving, Wait
from jetfleet_agent.rules.summary import Underway, summarise
from jetfleet_agent.rules.switching import FAILURES_BEFORE_REVERTING, slot_after
from jetfleet_protocol.encoding import decode, encode
from jetfleet_protocol.messages import Desired, Report, Status
from jetfleet_server.auth.actions import Action, Resources
from jetfleet_server.core.config import Config
from jetfleet_server.devices.service import label_device
from jetfleet_server.devices.statuses import store_status
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.models.storage import add_version
from jetfleet_server.rollouts import service
from jetfleet_server.rollouts.desired_state import DesiredStateSender
from jetfleet_server.rollouts.late_joiners import settle_devices
from jetfleet_server.rollouts.progress import RolloutProgress
from jetfleet_server.rollouts.runner import resume_after_restart
from jetfleet_server.rollouts.storage import get_rollout
from jetfleet_server.rollouts.views import rollout_view
from jetfleet_server.schemas.rollouts import PinRequest, RolloutRequest
from jetfleet_server.store.authority import Authority
from jetfleet_server.store.changes import with_uncommitted
from jetfleet_server.store.files import Files
from jetfleet_server.store.tables.auth import OperatorToken
from jetfleet_server.store.tables.devices import Device
from tests.support.values import engine, manifest, platform


class SimulatedDevice:
    """Takes at once each step that the planner asks for."""

    def __init__(self, tensorrt="8.5", capabilities=CAPABILITIES):
        self.platform, self.capabilities = platform(tensorrt), capabilities
        self.desired, self.files, self.engines, self.slots = None, set(), [], {}
        self.history = [None]  # the versions that it has served
        self.failures = {}  # by version: how its build fails, or "reverted" for one that fails its requests
        self.stuck = False  # its builds never end
        self.held = False  # an application holds the switch lock
        self._failed_work = {}

    def work(self, now):
        """Follow the plan as far as it goes, and return the report."""
        while True:
            steps = plan(self.desired, observed := self._observe(now))
            building = [Underway(step) for step in steps if isinstance(step, Build) and self.stuck]
            if building or not (step := next((step for step in steps if not isinstance(step, Wait)), None)):
                return Report(
                    agent_version="",
                    capabilities=self.capabilities,
                    position=self.desired and self.desired.position,
                    platform=self.platform,
                    models=summarise(self.desired, observed, steps, building),
                )
            self._take(step, now)

    def slow_down(self, version, best_ms):
        for index, built in enumerate(self.engines):
            if built.built_for == f"m:{version}":
                passed = {key: check.model_copy(update={"best_ms": best_ms}) for key, check in built.passed.items()}
                self.engines[index] = built.model_copy(update={"passed": passed})

    def _take(self, step, now):
        match step:
            case Download():
                self.files.add(step.file.sha256)
            case Build() if self.failures.get(step.manifest.version, "reverted") != "reverted":
                self._failed_work[step.work] = step.manifest.version
            case Build():
                built = engine(step.manifest, self.platform, step.rebuild)
                self.engines.append(built.model_copy(update={"built_for": step.manifest.reference}))
            case Activate():
                self.slots[step.manifest.name] = slot_after(step, self.slots.get(step.manifest.name), now)
                self.history += [step.manifest.version] * (step.manifest.version != self.history[-1])
            case Deactivate():
                del self.slots[step.name]
                self.history.append(None)
            case _:
                raise NotImplementedError(step)

    def _observe(self, now):
        loaded = {
            name: Loaded(
                version=slot.manifest.version,
                build=slot.engine.build,
                state="serving",
                errors_in_a_row=FAILURES_BEFORE_REVERTING * (self.failures.get(slot.manifest.version) == "reverted"),
            )
            for name, slot in self.slots.items()
        }
        return Observed(
            platform=self.platform,
            files=self.files,
            engines=self.engines,
            slots=self.slots,
            serving=Serving(pid=1, fingerprint=self.platform.fingerprint, models=loaded),
            backoffs={
                work: Backoff(failure(self.failures[version], "", 1), 0, lasting=True)
                for work, version in self._failed_work.items()
                if version in self.failures
            },
            blocker=None,
            now=now,
            local_time=datetime.fromtimestamp(now, timezone.utc),
            probation_s=86400,
            online=True,
            switch_held=self.held,
        )


class SimulatedFleet:
    """Has versions 1 to 4 of the model m, and a clock that the test moves."""

    def __init__(self, home, database, monkeypatch):
        self.database, self.now, self.devices, self.wakes = database, 1e9, {}, []
        config, self.authority = Config(hosts=["a"]), Authority(home)
        self.server = Resources(config, database, self.authority, Files(home), lambda: self.wakes.append(self.now))
        self.sender = DesiredStateSender(None, self.authority, config)
        self._progress, self._changed = RolloutProgress(), database.changes.follow()
        monkeypatch.setattr(time, "time", lambda: self.now)
        for version in range(1, 5):
            self.add_version(manifest(version))

    def do(self, function, *arguments):
        with self.database.write() as session:
            return function(session, *arguments)

    def on(self, name, function):
        return self.do(lambda session: function(session, session.get(Device, name)))

    def act(self, function, *arguments, role="admin"):
        """Call a service function as an operator."""
        return function(Action(self.server, OperatorToken(digest="", name="tester", role=role)), *arguments)

    def add_version(self, draft):
        self.do(add_version, draft, Survey(graphs={}, runs_on_cpu=True), [])

    def enrol(self, name, *arguments, **settings):
        self.devices[name] = SimulatedDevice(*arguments, **settings)
        self.do(lambda session: session.add(Device(id=name, labels={}, certificate="")))
        self.on(name, self._report)

    def connect(self, name, online):
        self.on(name, lambda _, device: setattr(device, "session", "on" if online else None))

    def label(self, name, **labels):
        self.act(label_device, name, labels)

    def pin(self, name):
        self.act(service.pin_device, name, PinRequest())
        self.tick()

    def unpin(self, name):
        self.act(service.unpin_device, name, "")
        self.tick()

    def start(self, version, select=(), **policy):
        request = RolloutRequest(
            model=f"m:{version}", select=select, policy=policy, force=True, supersede=True, allow_interface_change=True
        )
        return self.act(service.start_rollout, request).id

    def roll_out(self, version, **policy):
        rollout = self.start(version, **policy)
        self.tick()
        return rollout

    def command(self, rollout, name):
        self.act(service.command_rollout, rollout, name)
        self.tick()

    def mend(self):
        for device in self.devices.values():
            device.failures.clear()

    def tick(self, seconds=1, times=6):
        for _ in range(times):
            self.now += seconds
            self.do(self._turn)
            self.do(self._exchange)

    def restart(self):
        """Forget what the server keeps in memory."""
        self.sender = DesiredStateSender(None, self.authority, self.server.config)
        self._progress, self._changed = RolloutProgress(), self.database.changes.follow()
        self.do(resume_after_restart)

    def view(self, rollout):
        return self.do(lambda session: rollout_view(session, get_rollout(session, rollout)))

    def state(self, rollout):
        return self.view(rollout).state

    def canaries(self, rollout):
        return [target.device for target in self.view(rollout).devices if target.wave == 1]

    @property
    def serving(self):
        return [device.history[-1] for device in self.devices.values()]

    def _turn(self, session):
        changed = self._changed.take()
        settle_devices(session)
        self._progress.advance(session, changed)
        self.sender.clear_for_sending(session, with_uncommitted(session, changed))

    def _exchange(self, session):
        online = [device.id for device in session.exec(select(Device)) if device.reachable]
        for row, desired in self.sender.documents(session, online):
            held = self.devices[row.id].desired
            if held is None or desired.position > held.position:
                self.devices[row.id].desired = decode(Desired, encode(desired))[0]
            self._report(session, row)

    def _report(self, session, row):
        store_status(session, row, Status(session="on", serial=1, report=self.devices[row.id].work(self.now)))
