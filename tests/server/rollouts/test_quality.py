"""Who is told to score and to shadow, and that no device switches past a shadow's verdict."""

import pytest

from jetfleet_protocol.quality import ShadowReport
from jetfleet_protocol.status import Failure, ModelStatus, Update
from jetfleet_server.rollouts.rules import commands, turns, waves
from jetfleet_server.schemas.rollout_policy import Policy
from jetfleet_server.schemas.rollout_state import Observation

SHADOW = {"quality": {"shadow_s": 600}}


def shadowed(verdict, state="staged"):
    failure = Failure(kind="disagrees", cause="", remedy="") if state == "failed" else None
    update = Update(version=2, state=state, failure=failure)
    return ModelStatus(version=1, digest="old", state="serving", update=update, shadow=ShadowReport(verdict=verdict))


SCORED = ModelStatus(version=2, digest="new", state="serving", accuracy={"top-1": 0.9})


class Rollout:
    def __init__(self, devices, without_model="", volunteers="", **policy):
        self.policy, self.now = Policy(**policy), 1e6
        self.seen = {name: Observation(True, name not in without_model, platform="p", owned=True) for name in devices}
        self.turn = waves.first_turn(self.policy, self.seen, set(volunteers), self.now)
        self.after()

    def after(self, seconds=1, **changes):
        """Each change is a device's status, or whether it is online. Returns the phases."""
        for name, change in changes.items():
            self.seen[name] = self.seen[name]._replace(**{"online" if isinstance(change, bool) else "status": change})
        for step in (0, seconds, 0, 0):
            self.now += step
            self.turn = turns.advance(self.policy, "new", self.turn, self.seen, self.now)
        return self.of("phase")

    def of(self, field):
        return {member.device: getattr(member, field) for member in self.turn.members}

    def command(self, name):
        self.turn = commands.command(name, self.turn, self.seen, self.now)
        return self.after()


def test_no_device_switches_until_every_shadow_has_agreed():
    rollout = Rollout("ab", **SHADOW)
    assert rollout.after(a=shadowed("agrees")) == {"a": "shadow", "b": "shadow"}
    assert rollout.command("pause") == {"a": "build", "b": "build"}
    assert rollout.command("resume") == {"a": "shadow", "b": "shadow"}
    assert rollout.after(b=shadowed("disagrees", "blocked")) == {"a": "shadow", "b": "shadow"}
    assert rollout.after(b=shadowed("disagrees", "failed")) == {"a": "back", "b": "back"}


def test_a_device_that_was_away_still_owes_its_verdict():
    rollout = Rollout("ab", **SHADOW)
    assert rollout.after(200, a=shadowed("agrees"), b=False) == {"a": "serve", "b": "shadow"}
    assert rollout.after(b=True)["b"] == "shadow"
    assert rollout.after(b=shadowed("agrees"))["b"] == "serve"


@pytest.mark.parametrize(
    ("other", "policy", "state"),
    [
        (shadowed("inconclusive"), {}, "paused"),
        (shadowed("inconclusive"), {"max_failures": "1"}, "running"),
        (shadowed("alone"), {}, "running"),
        (shadowed("agrees"), {"stage": True}, "staged"),
    ],
)
def test_a_shadow_without_a_result_pauses_unless_its_device_could_fail(other, policy, state):
    (rollout := Rollout("ab", **SHADOW, **policy)).after(a=shadowed("agrees"), b=other)
    assert (rollout.turn.run.state, set(rollout.of("phase").values())) == (
        state,
        {"serve" if state == "running" else "build"},
    )


def test_a_device_that_serves_the_version_already_is_no_evidence():
    (rollout := Rollout("ab", **SHADOW, max_failures="1")).after(a=SCORED, b=shadowed("disagrees", "failed"))
    assert rollout.turn.run.state == "failed"
    (rollout := Rollout("a", **SHADOW)).after(a=SCORED)
    assert (rollout.turn.run.state, rollout.turn.run.shadowed) == ("succeeded", True)


def test_only_a_canary_that_compared_two_engines_spares_the_others_their_scoring():
    rollout = Rollout("abc", without_model="ab", waves=["1", "100%"], soak_s=0)
    assert rollout.after(c=SCORED) == dict.fromkeys("abc", "serve")
    assert rollout.of("scores") == {"a": False, "b": False, "c": True}
    (rollout := Rollout("abc", without_model="ab", volunteers="a", waves=["1", "100%"], soak_s=0)).after(a=SCORED)
    assert rollout.of("scores") == {"a": True, "b": False, "c": True}
