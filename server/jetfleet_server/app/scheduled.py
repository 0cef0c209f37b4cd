"""What the server does at intervals."""

from collections.abc import Callable
from contextlib import suppress

from sqlalchemy.exc import OperationalError

from jetfleet_protocol.scheduling import Scheduler
from jetfleet_protocol.topics import SHARDS
from jetfleet_server.api.context import Services
from jetfleet_server.app.housekeeping import drop_old_captures, drop_old_patches, tidy
from jetfleet_server.app.ingest import Ingest
from jetfleet_server.health.webhooks import WebhookSender, make_notices
from jetfleet_server.mqtt.broker import Broker
from jetfleet_server.store.replicas import Replica
from jetfleet_server.transfer.chunks import Chunks

HOUSEKEEPING_INTERVAL_S = 30


def start_scheduler(
    services: Services, replica: Replica, ingest: Ingest, chunks: Chunks, broker: Broker | None
) -> Scheduler:
    config, database, files, scheduler = services.config, services.database, services.files, Scheduler()

    def every(seconds: float, task: Callable[[], None], as_leader: bool = False) -> None:
        def run() -> None:
            with suppress(OSError, OperationalError):  # ingest and the controller say so once
                if replica.leads or not as_leader:
                    task()

        scheduler.every(seconds, run)

    def take_share() -> None:
        replica.look_around()
        services.gateway.serve(replica.shards)
        chunks.take_share(len(replica.shards) / SHARDS)

    def announce() -> None:
        with database.write() as session:
            make_notices(session, config.notice_wait_s, config.dashboard)

    def clean_up() -> None:
        ingest.drop_silent(config.telemetry_interval_s)
        drop_old_patches(database, files)
        tidy(database, config.keep_days)
        drop_old_captures(database, config.keep_days, config.captures_limit_mb)

    for task in (take_share, services.monitor.check_if_due, services.disconnects.unmute_due, ingest.make_up_for_outage):
        every(1, task)
    if broker:
        every(1, broker.restart_if_too_large)
    for task in (announce, WebhookSender(database).deliver_due):
        every(1, task, as_leader=True)
    for task in (files.drop_stale, ingest.store_traffic):
        every(HOUSEKEEPING_INTERVAL_S, task)
    every(HOUSEKEEPING_INTERVAL_S, clean_up, as_leader=True)
    scheduler.start()
    return scheduler
