"""Switching a model to an engine that has passed its check."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress

from jetfleet_agent.config import Config
from jetfleet_agent.rules.failures import Cancelled, Failed
from jetfleet_agent.rules.steps import Activate, Need, Work
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.state.switch_lock import SwitchLock
from jetfleet_agent.work.hooks import run_hook
from jetfleet_agent.work.lane import Job
from jetfleet_client import wire
from jetfleet_client.errors import InferenceError, Unavailable
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.preprocessing import read_samples

log = logging.getLogger(__name__)

LOCK_PATIENCE_S = 1


class Switch:
    def __init__(self, config: Config, serving: ServingProcess, slots: Slots, cache: Cache, lock: SwitchLock) -> None:
        self._serving, self._slots, self._cache, self._lock = serving, slots, cache, lock
        self._config, self._unload_first = config, config.swap == "unload-first"

    def activate(self, step: Activate) -> None:
        """Load, then record, then swap. Cut off before the record, the old engine stays; after it, the new one."""
        name, entry = step.manifest.name, self._slots.serving_entry(step.manifest, step.engine)
        try:
            with self._serving.connect() as connection, ExitStack() as stack:
                replaces = connection.call({"op": "models"})[0]["models"].get(name, {}).get("state") == "serving"
                if replaces and not step.reversion:  # the application may have taken its lock since this was planned
                    stack.enter_context(self._lock.taken(_for_at_most(LOCK_PATIENCE_S)))
                if self._unload_first:
                    connection.call({"op": "suspend", "model": name})
                connection.call({"op": "prepare", "model": name, "entry": entry}, self._warm_up(step))
                self._show(step)
                self._slots.activate(step)
                connection.call({"op": "sync"})
        except Unavailable as error:
            raise Failed("crash", f"The engine could not be loaded for serving. {error}") from None
        except InferenceError as error:
            raise Failed(error.kind, str(error)) from None
        self._cache.touch([step.engine.build, *(file.sha256 for file in step.manifest.files)])

    @contextmanager
    def room_for_second_engine(self, job: Job) -> Iterator[None]:
        """Where two do not fit, unload the old one for as long as this lasts."""

        def keep_waiting() -> None:
            job.progress("waiting for the application's switch lock", None)
            job.stop_if_cancelled()
            if not self._must_respect_hold(job.step):
                raise Cancelled  # it is planned again at once

        with ExitStack() as stack:
            if self._unload_first and self._must_respect_hold(job.step):
                stack.enter_context(self._lock.taken(keep_waiting))
            with suppress(InferenceError):  # with no serving process there is room anyway
                if self._unload_first and job.step.need is not Need.SPARE:  # a spare is not worth an outage
                    stack.enter_context(self._serving.connect()).call(
                        {"op": "suspend", "model": job.step.manifest.name}
                    )
            yield

    def _must_respect_hold(self, step: Work) -> bool:
        """After an upgrade the old process may still serve. A hold protects no model that is down or being reverted."""
        slot = self._slots.current.get(step.manifest.name)
        if step.need is Need.RESTORE:
            return bool(slot and slot.manifest == step.manifest and self._serving.was_serving(step.manifest.name))
        return step.need is Need.UPDATE

    def _show(self, step: Activate) -> None:
        """Point current/ at it and run the hook. If that fails, both are done again for what was there."""
        name, showcase, old = step.manifest.name, self._slots.showcase, self._slots.current.get(step.manifest.name)
        settings = self._config.for_model(name)

        def announce(manifest: Manifest) -> None:
            if settings.hook:
                run_hook(settings.hook, manifest, showcase.path(name), settings.hook_deadline_s)

        showcase.show(step.manifest, step.engine)
        try:
            announce(step.manifest)
        except Failed as failed:
            # There is nowhere further back to go from a rollback, or from an engine that an upgrade has made useless.
            if step.going_back or step.need is Need.RESTORE:
                log.error("%s", failed)
                return
            self._slots.mirror()
            if old:
                with suppress(Failed):
                    announce(old.manifest)
            raise

    def _warm_up(self, step: Activate) -> dict[str, wire.Tensor]:
        """The first sample. Without it the first request is slower, which must not stop a rollback."""
        try:
            path = self._cache.verified_path(step.manifest.proof.samples)
            with closing(read_samples(path, step.manifest)) as samples:
                return {name: wire.from_array(array) for name, array in next(samples).items()}
        except Failed:
            return {}


def _for_at_most(seconds: float) -> Callable[[], None]:
    deadline = time.monotonic() + seconds

    def keep_waiting() -> None:
        if time.monotonic() > deadline:
            raise Cancelled

    return keep_waiting
