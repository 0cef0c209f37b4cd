import pytest

from jetfleet_protocol.messages import Report
from jetfleet_protocol.status import Failure, ModelStatus, Update
from jetfleet_server.devices.rules.platforms import by_platform
from tests.support.values import platform


@pytest.mark.parametrize(
    ("kind", "builds", "passes", "shown"),
    [
        ("unsupported_operator", False, None, True),
        ("check_failed", True, False, True),
        ("slow", True, False, True),
        ("hook_failed", True, True, True),
        ("download", None, None, False),
        ("from_a_newer_agent", None, None, True),
    ],
)
def test_what_a_failure_says_about_a_version_on_its_platform(kind, builds, passes, shown):
    update = Update(version=1, state="failed", failure=Failure(kind=kind, cause="why", remedy=""))
    status = ModelStatus(version=1, digest="d", state="failed", update=update)
    report = Report(agent_version="", capabilities=(), platform=platform(), models={"m": status})
    (model,) = by_platform({"a": report}, {})[0].models
    assert (model.builds, model.passes, model.failure) == (builds, passes, update.failure if shown else None)
