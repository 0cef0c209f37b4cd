"""What every service function gets from its action."""

import re

import pytest

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.admin.recovery import hold
from jetfleet_server.auth.service import audit_log
from jetfleet_server.core.errors import Conflict, Forbidden
from jetfleet_server.devices.service import label_device
from jetfleet_server.schemas.auth import AuditFilter
from jetfleet_server.store.tables.devices import Device
from tests.support.needs import ROOT


def labels(fleet):
    return fleet.on("a", lambda _, device: device.labels)


def test_only_an_action_that_succeeds_is_committed_and_wakes_the_controller_but_each_is_logged(fleet):
    def label_and_fail(action):
        with action.transaction() as session:
            session.get(Device, "a").labels = {"site": "never"}
            raise JetfleetError("No.")

    fleet.wakes.clear()
    with pytest.raises(Forbidden):
        fleet.act(label_device, "a", {"site": "lab"}, role="viewer")
    with pytest.raises(JetfleetError):
        fleet.act(label_and_fail)
    assert (labels(fleet), fleet.wakes) == ({}, [])
    fleet.act(label_device, "a", {"site": "lab"}, role="operator")
    fleet.do(hold)
    with pytest.raises(Conflict, match="restored from a backup"):
        fleet.act(label_device, "a", {"site": "roof"})
    assert (labels(fleet), len(fleet.wakes)) == ({"site": "lab"}, 1)
    assert [entry.status for entry in fleet.act(audit_log, AuditFilter(who="tester", limit=4))] == [403, 422, 200, 409]


def test_the_entry_is_committed_before_the_change_is_tried(fleet):
    def look(action):
        with action.audited():
            return fleet.act(audit_log, AuditFilter(who="tester", limit=1))[0].status

    assert fleet.act(look) is None


def test_routes_and_pages_neither_write_nor_check_roles_themselves():
    files = [path for folder in ("api", "dashboard") for path in ROOT.glob(f"server/jetfleet_server/{folder}/*.py")]
    assert files
    assert [p.name for p in files if re.search(r"\.(write|transaction|audited|require)\(|wake_", p.read_text())] == []
