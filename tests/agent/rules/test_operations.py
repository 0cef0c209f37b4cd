from datetime import datetime, timezone

import pytest

from jetfleet_agent.config import Config
from jetfleet_agent.rules.operations import Progress, Situation, after_start, baselines, refusal
from jetfleet_protocol.gates import Gates
from jetfleet_protocol.operations import Operation
from jetfleet_protocol.status import Failure, Health, ModelStatus, Update
from tests.support import values

ACTION = Operation(id="a", kind="action", name="maxn", gates=Gates(max_error_rate=0.01, max_slowdown=2))
UPGRADE = Operation(id="u", kind="upgrade", name="1.10", file=values.file("wheel"))


def model(best_ms, state="serving", failed_version=None):
    health = Health(requests=0, errors=0, crashes=0, best_ms=best_ms)
    failure = Failure.of(kind="check_failed", cause="It answers wrongly.", remedy="Push another.")
    update = failed_version and Update(version=failed_version, state="failed", failure=failure)
    return {"m": ModelStatus(version=1, digest="d", state=state, health=health, update=update)}


@pytest.mark.parametrize(
    ("now", "blocker", "state", "kind"),
    [
        (model(11), None, "done", None),
        (model(30), None, "failed", "slow"),
        (model(11), "Waiting for a reboot.", "checking", None),
        (model(11, "rebuilding"), None, "checking", None),
        (model(11, "crashing"), None, "failed", "not_serving"),
        (model(11, "failed", failed_version=1), None, "failed", "not_serving"),
        (model(11, "rebuilding", failed_version=2), None, "checking", None),
        (model(11, "blocked", failed_version=2), None, "checking", None),
        ({}, None, "done", None),  # it was undeployed meanwhile
    ],
)
def test_an_action_is_done_only_when_the_models_serve_as_before(now, blocker, state, kind):
    situation = Situation(now, datetime.now(timezone.utc), held=False, online=True, blocker=blocker, usable=True)
    status = after_start(ACTION, Progress(state="done"), baselines(model(10)), situation)
    assert (status.state, status.failure and status.failure.kind) == (state, kind)


def test_everything_is_refused_by_default_and_a_downgrade_unless_asked_for():
    willing = Config(upgrades=True, actions={"maxn": {"command": "/bin/true"}})
    assert [bool(refusal(each, Config(), "1.9")) for each in (ACTION, UPGRADE)] == [True, True]
    assert [refusal(each, willing, "1.9") for each in (ACTION, UPGRADE)] == [None, None]
    assert "--allow-downgrade" in refusal(UPGRADE, willing, "1.11").remedy
    assert refusal(UPGRADE.model_copy(update={"downgrade": True}), willing, "1.11") is None
