"""Put the agent's parts together, and run them."""

import logging
import threading
from contextlib import ExitStack, suppress
from functools import partial

from sqlalchemy.exc import OperationalError

from jetfleet_agent.answers.captures import Captures
from jetfleet_agent.answers.local_inference import LocalInference
from jetfleet_agent.answers.pictures import serve_pictures
from jetfleet_agent.answers.summaries import Summaries
from jetfleet_agent.config import Config
from jetfleet_agent.host.memory import give_back_memory
from jetfleet_agent.host.system import boot_id, module_serial
from jetfleet_agent.http.server import serve_http
from jetfleet_agent.jobs.progress import Progress, forget_other_jobs
from jetfleet_agent.jobs.run import Run
from jetfleet_agent.jobs.schedule import Jobs
from jetfleet_agent.operations.follower import Operations
from jetfleet_agent.reconciler import Reconciler
from jetfleet_agent.remote import direct
from jetfleet_agent.remote.requests import Requests
from jetfleet_agent.remote.uplink import Uplink
from jetfleet_agent.reporter import Reporter
from jetfleet_agent.runtime.kernel_check import KernelCheck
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
from jetfleet_agent.state.reserve import tend_reserve
from jetfleet_agent.state.revocations import RevocationList
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.state.switch_lock import SwitchLock, TogetherLock
from jetfleet_agent.work.builds import Builder
from jetfleet_agent.work.download import Downloader
from jetfleet_agent.work.executor import Executor
from jetfleet_agent.work.quality import QualityTrials
from jetfleet_agent.work.switch import Switch
from jetfleet_agent.work.timings import Timings
from jetfleet_protocol.encoding import decode, digest_of
from jetfleet_protocol.enrolment import CLONES_PATH
from jetfleet_protocol.jobs import Job
from jetfleet_protocol.messages import DEFAULT_TELEMETRY_INTERVAL_S, Chunk, Desired, Offer, Request
from jetfleet_protocol.program import installed_version, notify_systemd
from jetfleet_protocol.scheduling import Scheduler

log = logging.getLogger(__name__)

CLONE_REPORT_INTERVAL_S = 900


def run_agent(
    layout: Layout, config: Config, launcher: Launcher, serving: ServingProcess, stop: threading.Event
) -> None:
    credentials = Credentials(layout)
    identity = credentials.identity()
    with ExitStack() as stack:
        tend_reserve(layout.reserve)
        database = Database(layout.database)
        stack.callback(database.close)
        cache, slots = Cache(layout, database), Slots(layout, config)
        documents = Documents(layout.desired, credentials)
        outbox = Outbox(database, config.outbox_limit_mb and config.outbox_limit_mb * (1 << 20))
        attempts = Attempts(database, digest_of(installed_version(), config), boot_id(), config.retry_delay_s)
        watch = PlatformWatch(layout, config, launcher, outbox)

        uplink = Uplink(credentials, config, documents, RevocationList(layout.revocations, credentials), outbox)
        downloader = Downloader(cache, uplink, config.download_mbit_s)
        timings = Timings(layout.timings, credentials, lambda: config.share_timings and uplink.session is not None)
        lock = SwitchLock(layout.switch_lock)
        builder = Builder(layout, config, launcher, cache, timings)
        switch = Switch(config, serving, slots, cache, lock, TogetherLock(layout.root))
        captures = Captures(layout, config, slots, cache, outbox, lambda: documents.current)
        trials = QualityTrials(layout, config, launcher, cache, slots, captures, serving.applications_active)
        executor = Executor(cache, slots, attempts, outbox, watch, downloader, builder, switch, trials)
        inference = LocalInference(layout.root, slots, cache)
        summaries = Summaries(serving, slots, inference, outbox, lambda: documents.current)

        def new_run(job: Job) -> Run:
            progress = Progress(job.name, database, outbox, layout.jobs)
            return Run(job, config.sources, progress, inference, outbox, serving.applications_active)

        jobs = Jobs(new_run)
        reporter = Reporter(layout, config, identity.device, watch, summaries, jobs, outbox, uplink, database)
        operations = Operations(layout, config, downloader)
        reconciler = Reconciler(
            config,
            documents,
            cache,
            slots,
            attempts,
            watch,
            serving,
            executor,
            reporter,
            lock,
            trials.shadows,
            operations,
        )
        requests = Requests(layout, credentials, uplink, inference, outbox)
        logging.getLogger().addHandler(requests.recent_log)

        kernels = KernelCheck(layout, config, launcher, watch)
        reporter.kernel_problem = lambda: kernels.problem

        scheduler = Scheduler()
        scheduler.every(1, lambda: kernels.run_if_due(_takes_pictures(documents.current)))
        scheduler.every(1, watch.probe_if_due)
        scheduler.every(config.probe_interval_s, cache.repair)
        scheduler.every(1, summaries.collect)
        if config.capture:
            scheduler.every(1, captures.collect)
        scheduler.every(config.results_flush_s, outbox.flush)
        scheduler.every(config.results_flush_s, database.tend)
        scheduler.every(GLANCE_INTERVAL_S, reporter.sampler.glance)
        scheduler.every(5, serving.trim_log)
        scheduler.every(20, give_back_memory)
        scheduler.every(_telemetry_interval(documents.current), reporter.sample, "telemetry", at_once=True)

        def follow_jobs() -> None:
            jobs.follow(documents.current.jobs if documents.current else ())

        def take_up_document() -> None:
            tend_reserve(layout.reserve)
            before, rollouts = _telemetry_interval(documents.current), _rollouts(documents.current)
            if documents.save():
                follow_jobs()
                if (interval := _telemetry_interval(documents.current)) != before:
                    scheduler.every(interval, reporter.sample, "telemetry", at_once=True)
                if _rollouts(documents.current) - rollouts:  # the application may have been mended since
                    attempts.forget_kind("hook_failed")
            uplink.follow_trust()

        def on_desired(payload: bytes) -> None:
            documents.accept(payload)
            reconciler.wake()

        uplink.handlers |= {
            Desired.kind: on_desired,
            Chunk.kind: lambda payload: downloader.receive(*decode(Chunk, payload)),
            Offer.kind: lambda payload: downloader.receive(*decode(Offer, payload)),
            Request.kind: requests.receive,
        }
        watch.on_probe, reconciler.before_turn = reconciler.wake, take_up_document

        log.info("Device %s runs on %s", identity.device, watch.probed.platform)
        scheduler.start()
        stack.callback(scheduler.shutdown)
        stack.enter_context(serve_pictures(layout.root))
        if config.http:
            http = serve_http(config.http_port, config.http_users, layout.root, lambda: watch.adopted.platform.backend)
            reporter.local_url = stack.enter_context(http)
        if documents.current:
            with suppress(OperationalError):
                forget_other_jobs(database, [job.name for job in documents.current.jobs])
        follow_jobs()
        serial = module_serial(config.host_root)
        if serial and credentials.clone_of(serial):
            log.error("This card is a copy of %s's. Run `jetfleet-agent doctor`.", identity.device)
            reporter.is_clone = True
            # Over HTTPS, since the broker would drop the original for it.
            report = partial(direct.call, credentials, "POST", CLONES_PATH, serial=serial)
            scheduler.every(CLONE_REPORT_INTERVAL_S, report, at_once=True)
        else:
            stack.enter_context(uplink)
        notify_systemd("READY=1")
        reconciler.run(stop)
        jobs.close()
        reporter.summarise_usage()


def _takes_pictures(desired: Desired | None) -> bool:
    return any(assignment.manifest.task.preprocessing for assignment in (desired.models if desired else ()))


def _rollouts(desired: Desired | None) -> set[int]:
    return {assignment.rollout for assignment in desired.models} if desired else set()


def _telemetry_interval(desired: Desired | None) -> float:
    return desired.telemetry_interval_s if desired else DEFAULT_TELEMETRY_INTERVAL_S
