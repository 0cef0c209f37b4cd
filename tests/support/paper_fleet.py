"""The server's rollout code on a real database, with devices that exist only as their reports."""

import time

from sqlmodel import select

from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import Failure, ModelStatus, Update
from jetfleet_server.fleet import overrides, rollouts
from jetfleet_server.fleet.devices import change_labels
from jetfleet_server.fleet.registry import add_version
from jetfleet_server.fleet.settling import settle_devices
from jetfleet_server.rules.operators import Survey
from jetfleet_server.rules.selection import platform_facts
from jetfleet_server.schemas import PinRequest, RolloutRequest
from jetfleet_server.store.tables import Assignment, Device, Fleet, Rollout, Target
from tests.support.values import manifest, platform


class PaperFleet:
    """Versions 1 to 4 of one model. A device does at once whatever its assignment allows."""

    def __init__(self, database, monkeypatch):
        self.database, self.now = database, 1e9
        self.history, self.platforms = {}, {}
        self.failures, self.health, self.stuck = {}, {}, set()  # the first two by device and version
        monkeypatch.setattr(time, "time", lambda: self.now)
        with database.write() as session:
            session.add(Fleet(telemetry_interval_s=1))
            for version in range(1, 5):
                add_version(session, manifest(version), Survey(graphs={}, runs_on_cpu=True), [])

    def do(self, action, *arguments):
        with self.database.write() as session:
            return action(session, *arguments)

    def on(self, name, action):
        return self.do(lambda session: action(session, session.get(Device, name)))

    def enrol(self, name, tensorrt="8.5"):
        self.history[name], self.platforms[name] = [None], platform(tensorrt)
        self.do(lambda session: session.add(Device(id=name, labels={}, certificate="", session="on")))
        self.on(name, self._report)

    def connect(self, name, online):
        self.on(name, lambda _, device: setattr(device, "session", "on" if online else None))

    def label(self, name, **labels):
        self.on(name, lambda _, device: change_labels(device, labels))

    def pin(self, name):
        self.on(name, lambda session, device: overrides.pin(session, None, device, PinRequest(), "tester"))
        self.tick()

    def unpin(self, name):
        self.on(name, lambda session, device: overrides.unpin(session, device, ""))
        self.tick()

    def start(self, version, **policy):
        request = RolloutRequest(
            model=f"m:{version}", policy=policy, force=True, supersede=True, allow_interface_change=True
        )
        return self.do(rollouts.start_rollout, None, request, "tester").id

    def roll_out(self, version, **policy):
        rollout = self.start(version, **policy)
        self.tick()
        return rollout

    def command(self, rollout, name):
        self.do(rollouts.command_rollout, rollout, name, "tester")
        self.tick()

    def tick(self, seconds=1, times=6):
        for _ in range(times):
            self.now += seconds
            self.do(lambda session: (settle_devices(session), rollouts.advance_rollouts(session)))
            self.do(lambda session: [self._report(session, d) for d in session.exec(select(Device)).all() if d.online])

    def state(self, rollout):
        return self.do(lambda session: session.get(Rollout, rollout).state)

    def canaries(self, rollout):
        targets = self.do(lambda session: session.exec(select(Target).where(Target.rollout_id == rollout)).all())
        return sorted(target.device_id for target in targets if target.member().wave == 0)

    @property
    def serving(self):
        return [history[-1] for history in self.history.values()]

    def _report(self, session, device):
        row, history, update = session.get(Assignment, (device.id, "m")), self.history[device.id], None
        wanted = row and row.version_id
        kind = self.failures.get((device.id, wanted))
        if kind:
            update = Update(version=wanted, state="failed", failure=Failure(kind=kind, cause="", remedy=""))
            history += history[-2:-1] * (history[-1] == wanted)
        elif wanted != history[-1] and row and (device.id in self.stuck or row.phase not in ("trial", "serve")):
            update = Update(version=wanted, state="building" if device.id in self.stuck else "staged")
        elif wanted != history[-1]:
            history.append(wanted)
        version, up = history[-1] or wanted, history[-1] is not None
        status = row and ModelStatus(
            version=version,
            digest=manifest(version).digest,
            state="serving" if up else update.state,
            engine="plan" if up else None,
            health=self.health.get((device.id, version)),
            update=update,
        )
        models = {"m": status} if status else {}
        report = Report(agent_version="", capabilities=(), platform=self.platforms[device.id], models=models)
        device.report_json, device.held_epoch, device.held_generation = report.model_dump_json(), 1, device.generation
        device.fingerprint, device.usable = report.platform.fingerprint, report.platform.usable
        device.platform_facts = platform_facts(report.platform)
        device.unsettled |= bool(status and status.reverted)
