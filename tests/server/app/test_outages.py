"""The server's rounds while its broker or disk is away, or a device is not what the database says."""

import threading
import time
from types import SimpleNamespace

from sqlalchemy import event
from sqlmodel import select

from jetfleet_protocol.messages import Position, Report, Status
from jetfleet_server.admin import recovery
from jetfleet_server.app.controller import Controller
from jetfleet_server.devices.revocation import revoke_device
from jetfleet_server.devices.revocation_list import RevocationSender
from jetfleet_server.devices.statuses import store_status
from jetfleet_server.health import webhooks
from jetfleet_server.health.monitor import AlertMonitor
from jetfleet_server.health.service import add_webhook
from jetfleet_server.health.webhooks import WebhookSender
from jetfleet_server.rollouts.operation_views import rebuild_view
from jetfleet_server.rollouts.operations import start_rebuild
from jetfleet_server.schemas.health import WebhookRequest
from jetfleet_server.schemas.rollouts import RebuildRequest
from jetfleet_server.store.replicas import Replica
from jetfleet_server.store.tables.health import Alert, Delivery
from tests.support.fleet import wait_for
from tests.support.receiver import receiver


def claim(fleet, name, position):
    report = Report(agent_version="", capabilities=(), position=position)
    fleet.on(name, lambda session, device: store_status(session, device, Status(session="on", serial=1, report=report)))


def test_time_without_the_broker_is_held_against_no_device(fleet):
    linked = threading.Event()
    revocations = RevocationSender(None, fleet.authority, fleet.database.changes.follow())
    controller = Controller(fleet.database, fleet.sender, revocations, Replica(fleet.database, False), linked)

    def state_after(seconds):
        for _ in range(seconds):  # one at a time, or it would be taken for a jump of the clock
            fleet.now += 1
            controller._turn()
        return fleet.state(rollout)

    rollout = fleet.start(2, deadline_s=20, offline_grace_s=5)
    for name in "abc":
        fleet.connect(name, False)
    assert state_after(40) == "running"
    linked.set()
    assert (state_after(3), state_after(40)) == ("running", "paused")


def test_a_device_that_is_ahead_of_the_server_takes_no_place_in_a_rebuild(fleet):
    rebuild = fleet.do(start_rebuild, RebuildRequest(at_once=1), "tester").rebuild
    for name in "ab":
        claim(fleet, name, Position(2, 0))
    fleet.do(fleet._turn)
    assert [d.state for d in fleet.do(rebuild_view, rebuild).devices] == ["pending", "queued", "pending"]


def test_a_rebuild_that_fails_on_every_online_device_still_reaches_the_offline_ones(fleet):
    for name in "ab":
        fleet.devices[name].failures[1] = "build_failed"
    fleet.connect("c", False)
    rebuild = fleet.do(start_rebuild, RebuildRequest(), "tester").rebuild
    fleet.tick()
    assert [d.state for d in fleet.do(rebuild_view, rebuild).devices] == ["failed", "failed", "queued"]
    fleet.connect("c", True)
    fleet.tick()
    assert [d.state for d in fleet.do(rebuild_view, rebuild).devices] == ["failed", "failed", "succeeded"]


def test_a_device_that_claims_the_last_epoch_can_still_be_sent_a_document(fleet):
    claim(fleet, "a", Position((1 << 60) - 1, 0))
    assert fleet.do(recovery.resolve, [], False, "tester") == ["a"]
    position = fleet.on("a", lambda _, device: Position(device.epoch, device.generation))
    assert Report(agent_version="", capabilities=(), position=tuple(position)).position.epoch > 1


def test_an_alert_that_fired_while_its_device_was_being_revoked_clears(fleet):
    fleet.on("a", revoke_device)
    fleet.do(lambda session: session.add(Alert(device_id="a", kind="hot", subject="", message="")))
    AlertMonitor(fleet.database, Replica(fleet.database, False)).check()
    assert fleet.do(lambda session: session.exec(select(Alert).where(Alert.device_id == "a")).one()).cleared_at


def test_a_notice_whose_delivery_cannot_be_recorded_is_not_posted_again_at_once(fleet, monkeypatch):
    pausing, released = threading.Event(), threading.Event()
    monkeypatch.setattr(
        webhooks, "time", SimpleNamespace(time=time.time, sleep=lambda _: pausing.set() or released.wait())
    )
    with receiver() as (url, received):
        fleet.act(add_webhook, WebhookRequest(name="ops", url=url))
        fleet.do(lambda session: session.add(Delivery(webhook="ops", notice="n", body="{}")))
        fleet.database.engine.dispose()
        event.listen(fleet.database.engine, "connect", lambda connection, _: connection.execute("PRAGMA query_only=1"))
        sender = WebhookSender(fleet.database)
        try:
            wait_for(lambda: sender.deliver_due() or pausing.is_set() or len(received) > 1)
            sender.deliver_due()
            assert (len(received), pausing.is_set()) == (1, True)
        finally:
            released.set()
