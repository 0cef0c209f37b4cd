"""Carry out a step: count the attempt, do the work, and record how it ended."""

import logging
import time
from contextlib import suppress

from sqlalchemy.exc import OperationalError
from typing_extensions import assert_never

from jetfleet_agent.rules.engines import Slot
from jetfleet_agent.rules.failures import BAD_PLAN, Cancelled, Failed
from jetfleet_agent.rules.steps import Activate, Build, Check, Download, Retime, Score, Shadow, Work
from jetfleet_agent.runtime.watch import PlatformWatch
from jetfleet_agent.state.attempts import Attempts
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.outbox import Outbox
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.work.builds import Builder
from jetfleet_agent.work.download import Downloader
from jetfleet_agent.work.quality import QualityTrials
from jetfleet_agent.work.switch import ActivationFailed, Switch
from jetfleet_agent.work.worker import RunningStep

log = logging.getLogger(__name__)


class Executor:
    def __init__(
        self,
        cache: Cache,
        slots: Slots,
        attempts: Attempts,
        outbox: Outbox,
        watch: PlatformWatch,
        downloader: Downloader,
        builder: Builder,
        switch: Switch,
        trials: QualityTrials,
    ) -> None:
        self._trials = trials
        self._cache, self._slots, self._attempts, self._outbox, self._watch = cache, slots, attempts, outbox, watch
        self._downloader, self._builder, self._switch = downloader, builder, switch

    def execute(self, running: RunningStep) -> None:
        with suppress(OSError, OperationalError):  # in recording how it ended. The backoff itself is held in memory.
            self._attempt(running)

    def deactivate(self, name: str) -> None:
        log.info("%s is no longer assigned", name)
        self._switch.deactivate(name)

    def _attempt(self, running: RunningStep) -> None:
        step = running.step
        try:
            if not isinstance(step, Download):  # a download loses nothing when it is cut off
                self._attempts.begin(step.work)
            self._perform(running)
            if isinstance(step, Download | Retime | Score | Shadow | Activate):
                self._attempts.forget(step.work)
            else:
                self._attempts.end(step.work)
        except Cancelled:
            self._attempts.end(step.work)
        except ActivationFailed as failed:
            if failed.step is not step:
                self._attempts.end(step.work)
            self._record(failed.step, failed)
        except Failed as failed:
            self._record(step, failed)
        except (OSError, OperationalError) as error:
            self._record(step, Failed("storage", f"The state folder failed: {getattr(error, 'orig', error)}."))
        except Exception as error:
            log.exception("Unexpected error while working on %s", step.manifest.reference)
            self._record(step, Failed("crash", f"The agent failed: {error!r}."))

    def _perform(self, running: RunningStep) -> None:
        step, started = running.step, time.monotonic()
        match step:
            case Download():
                self._downloader.download(step.file, step.source, running)
            case Build():
                engine = self._builder.build(step, running, self._watch.adopted, self._attempts.has_failed(step.work))
                seconds = round(time.monotonic() - started, 1)
                self._event("built", step, f"was built in {engine.precision} in {seconds} s.", seconds=seconds)
            case Check():
                with self._switch.room_for_second_engine(running):
                    self._builder.check(step, running, self._watch.adopted)
            case Retime():
                with self._switch.room_for_second_engine(running):
                    self._builder.retime(step, running, self._watch.adopted)
            case Score():
                with self._switch.room_for_second_engine(running):
                    self._trials.score(step, running, self._watch.adopted.runtime)
            case Shadow():
                report = self._trials.shadow(step, running, self._watch.adopted.runtime)
                self._event(
                    "shadowed",
                    step,
                    f"ended its shadow. {report.problem or f'It had {report}.'}",
                    verdict=report.verdict,
                )
            case Activate():
                before = self._slots.current
                self._switch.activate(step)
                for each in step.activations:
                    self._attempts.forget(each.work)
                    self._announce(each, before.get(each.manifest.name))
            case _:
                assert_never(step)

    def _announce(self, step: Activate, before: Slot | None) -> None:
        new, old = step.engine.check_for(step.manifest), before and before.engine.check_for(before.manifest)
        if before and step.reversion:
            text = f"was given up for version {step.manifest.version}. {step.reversion.failure.cause}"
            self._outbox.event(
                "reverted",
                f"{before.manifest.reference} {text}",
                model=before.manifest.name,
                version=before.manifest.version,
                serves=step.manifest.version,
            )
        elif before and old and new and before.manifest == step.manifest and before.engine.build != step.engine.build:
            text = f"serves from a rebuilt engine; latency {old.latency_ms} ms before, {new.latency_ms} ms after."
            self._event("rebuilt", step, text, latency_before_ms=old.latency_ms, latency_after_ms=new.latency_ms)
        elif new:
            self._event("activated", step, f"is serving: {step.engine.precision}, {new.verdict}.")

    def _record(self, step: Work, failed: Failed) -> None:
        if failed.kind in ("platform_changed", "broken_platform"):
            self._watch.doubt()
        backoff = self._attempts.fail(step.work, failed.kind, str(failed))
        if isinstance(step, Check | Activate):
            # An engine that another version has passed with may be serving: only proof against the plan removes it.
            shared = isinstance(step, Check) and bool(step.engine.passed)
            bad_plan = failed.kind == "damaged" or (failed.kind in BAD_PLAN and not shared)
            if bad_plan or (backoff.lasting and not step.engine.passed):
                self._cache.remove([step.engine.build])
        outlook = "failed" if backoff.lasting else "will be tried again"
        self._event("failed", step, f"{outlook}: {backoff.failure.cause}", kind=failed.kind)

    def _event(self, event: str, step: Work, text: str, **details: object) -> None:
        manifest = step.manifest
        self._outbox.event(
            event, f"{manifest.reference} {text}", model=manifest.name, version=manifest.version, **details
        )
