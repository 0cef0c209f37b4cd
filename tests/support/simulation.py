"""Imagined devices under the real rollout rules, with a clock that the test moves."""

from dataclasses import dataclass, field

from jetfleet_protocol.status import Failure, Health, ModelStatus, Past, Update
from jetfleet_server.rollouts.rules import commands, turns, waves
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import BACK, UNDER_WAY, Member, Observation, Run, Turn

STEPS = ("downloading", "downloaded", "building", "staged", "serving")
FARTHEST = {"download": 1, "build": 3, "trial": 4, "serve": 4}


@dataclass
class Device:
    platform: str = "orin"
    fault: str | None = None  # check, slow, crash, errors, stuck or silent
    online: bool = True
    pinned: bool = False
    step: int = -1
    phase: str | None = None  # as last heard
    told: str | None = None
    requests: int = 0
    status: ModelStatus | None = field(default=None, repr=False)

    @property
    def serves_new(self):
        return self.step == 4

    def work(self):
        if not self.online:
            return
        self.phase = self.told
        if self.phase in (None, BACK):
            self.step, self.status = -1, None
            return
        if self.step < min(FARTHEST[self.phase], {"stuck": 2, "check": 3}.get(self.fault, 4)):
            self.step += 1
        self.requests += 100 * self.serves_new
        if self.serves_new:
            health = Health(
                requests=self.requests,
                errors=self.requests // 2 * (self.fault == "errors"),
                crashes=self.fault == "crash",
                best_ms=30 if self.fault == "slow" else 11,
                before=Past(best_ms=10, error_rate=0),
            )
            self.status = ModelStatus(version=2, digest="new", state="serving", health=health)
            self.online = self.fault != "silent"
        else:
            failure = (
                Failure(kind="check_failed", cause="", remedy="") if self.fault == "check" and self.step == 3 else None
            )
            update = Update(version=2, state="failed" if failure else STEPS[self.step], failure=failure)
            self.status = ModelStatus(version=1, digest="old", state="serving", update=update)

    def seen(self):
        fresh = self.phase == self.told
        return Observation(
            online=self.online,
            platform=self.platform,
            status=self.status if fresh else None,
            owned=self.told not in (None, BACK),
            pinned=self.pinned,
            restored=fresh and self.told == BACK,
        )


class Simulation:
    def __init__(self, devices, **policy):
        self.devices, self.policy, self.now = dict(devices), Policy(**policy), 1e6
        self.turn = waves.first_turn(self.policy, self.seen(), set(), self.now)

    @property
    def run(self):
        return self.turn.run

    def states(self):
        return {member.device: member.state for member in self.turn.members}

    def on_new(self):
        return {name for name, device in self.devices.items() if device.serves_new}

    def seen(self):
        return {name: device.seen() for name, device in self.devices.items()}

    def adopt(self, turn):
        self.turn = turn
        for member in turn.members:
            self.devices[member.device].told = member.phase or self.devices[member.device].told

    def tick(self, seconds=10):
        self.now += seconds
        self.adopt(turns.advance(self.policy, "new", self.turn, self.seen(), self.now))
        for device in self.devices.values():
            device.work()

    def pass_time(self, ticks=200, seconds=10):
        for _ in range(ticks):
            self.tick(seconds)
        return self.run.state

    def command(self, name):
        self.adopt(commands.command(name, self.turn, self.seen(), self.now))

    def join(self, name, device):
        if self.run.state not in (*UNDER_WAY, "succeeded"):
            return  # it no longer stands
        self.devices[name] = device
        self.turn.members.append(waves.newcomer(name, self.run.last_wave, device.seen(), self.now, self.policy))

    def restart(self, down_s):
        """Only what was stored comes back, and at first nobody is connected."""
        stored = Turn(
            Run.model_validate_json(self.run.model_dump_json()),
            [Member.model_validate_json(member.model_dump_json()) for member in self.turn.members],
        )
        self.now += down_s
        self.turn = commands.after_restart(self.policy, stored, self.now - down_s, self.now)
        nobody = {name: seen._replace(online=False) for name, seen in self.seen().items()}
        self.adopt(turns.advance(self.policy, "new", self.turn, nobody, self.now))
