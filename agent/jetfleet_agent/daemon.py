"""Putting the agent's parts together."""

import logging
import threading
from contextlib import ExitStack
from datetime import datetime, timedelta, timezone

from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.interval import IntervalTrigger

from jetfleet_agent.answers.desk import Desk
from jetfleet_agent.answers.tally import Tally
from jetfleet_agent.config import Config
from jetfleet_agent.host.memory import give_back_memory
from jetfleet_agent.host.system import boot_id
from jetfleet_agent.http.server import serve_http
from jetfleet_agent.jobs.runs import Jobs
from jetfleet_agent.reconciler import Reconciler
from jetfleet_agent.remote.requests import Requests
from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.reporter import Reporter
from jetfleet_agent.runtime.launcher import Launcher
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.runtime.watch import PlatformWatch
from jetfleet_agent.sensors.sampler import GLANCE_INTERVAL_S
from jetfleet_agent.state.attempts import Attempts
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.credentials import Credentials
from jetfleet_agent.state.database import Database
from jetfleet_agent.state.documents import Documents
from jetfleet_agent.state.layout import Layout
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.state.switch_lock import SwitchLock
from jetfleet_agent.work.download import Downloader
from jetfleet_agent.work.executor import Executor
from jetfleet_agent.work.switch import Switch
from jetfleet_agent.work.workshop import Workshop
from jetfleet_protocol.encoding import decode, digest_of
from jetfleet_protocol.messages import DEFAULT_TELEMETRY_INTERVAL_S, Chunk, Desired, Request
from jetfleet_protocol.program import installed_version, notify_systemd

log = logging.getLogger(__name__)


def run_agent(
    layout: Layout, config: Config, launcher: Launcher, serving: ServingProcess, stop: threading.Event
) -> None:
    credentials = Credentials(layout)
    identity = credentials.identity()
    with ExitStack() as stack:
        database = Database(layout.database)
        stack.callback(database.close)
        cache, slots = Cache(layout, database), Slots(layout, config)
        documents = Documents(layout.desired, identity)
        outbox = Outbox(database, config.outbox_limit_mb * (1 << 20))
        attempts = Attempts(database, digest_of(installed_version(), config), boot_id(), config.retry_delay_s)
        watch = PlatformWatch(layout, config, launcher, outbox)

        uplink = Uplink(credentials, outbox)
        downloader = Downloader(cache, uplink)
        lock = SwitchLock(layout.switch_lock)
        workshop, switch = Workshop(layout, config, launcher, cache), Switch(config, serving, slots, cache, lock)
        executor = Executor(cache, slots, attempts, outbox, watch, downloader, workshop, switch)
        desk = Desk(layout.root, slots, cache)
        tally = Tally(serving, slots, desk, outbox, lambda: documents.current)
        jobs = Jobs(config.sources, layout.jobs, desk, outbox)
        reporter = Reporter(layout, config, identity.device, watch, tally, jobs, outbox, uplink)
        reconciler = Reconciler(config, documents, cache, slots, attempts, watch, serving, executor, reporter, lock)
        requests = Requests(layout, identity, uplink, desk, outbox)
        logging.getLogger().addHandler(requests.recent_log)

        scheduler = BackgroundScheduler(
            timezone=timezone.utc, job_defaults={"coalesce": True, "misfire_grace_time": None}
        )
        scheduler.add_job(watch.probe_if_due, "interval", seconds=1)
        scheduler.add_job(cache.repair, "interval", seconds=config.probe_interval_s)
        scheduler.add_job(tally.collect, "interval", seconds=1)
        scheduler.add_job(outbox.flush, "interval", seconds=config.results_flush_s)
        scheduler.add_job(reporter.sampler.glance, "interval", seconds=GLANCE_INTERVAL_S)
        scheduler.add_job(give_back_memory, "interval", seconds=20)
        first_sample = datetime.now(timezone.utc) + timedelta(seconds=0.2)
        telemetry = scheduler.add_job(
            reporter.sample, "interval", seconds=_telemetry_interval(documents.current), next_run_time=first_sample
        )

        def follow_jobs() -> None:
            jobs.follow(documents.current.jobs if documents.current else ())

        def on_desired(payload: bytes) -> None:
            before, rollouts = _telemetry_interval(documents.current), _rollouts(documents.current)
            documents.accept(payload)
            if _rollouts(documents.current) - rollouts:  # the application may have been mended since
                attempts.forget_kind("hook_failed")
            reconciler.wake()
            follow_jobs()
            if (interval := _telemetry_interval(documents.current)) != before:
                scheduler.modify_job(
                    telemetry.id,
                    trigger=IntervalTrigger(seconds=interval, timezone=timezone.utc),
                    next_run_time=datetime.now(timezone.utc),
                )

        uplink.handlers |= {
            Desired.kind: on_desired,
            Chunk.kind: lambda payload: downloader.receive(*decode(Chunk, payload)),
            Request.kind: requests.receive,
        }
        watch.on_probe = reconciler.wake

        log.info("Device %s runs on %s", identity.device, watch.probed.platform)
        scheduler.start()
        stack.callback(scheduler.shutdown)
        if config.http:
            http = serve_http(config.http_port, layout.root, lambda: watch.adopted.platform.backend)
            reporter.local_url = stack.enter_context(http)
        follow_jobs()
        stack.enter_context(uplink)
        notify_systemd("READY=1")
        reconciler.run(stop)
        jobs.close()
        reporter.summarise_usage()


def _rollouts(desired: Desired | None) -> set[int]:
    return {assignment.rollout for assignment in desired.models} if desired else set()


def _telemetry_interval(desired: Desired | None) -> float:
    return desired.telemetry_interval_s if desired else DEFAULT_TELEMETRY_INTERVAL_S
