"""Switching a model to an engine that has passed its check."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

from jetfleet_agent.config import Config
from jetfleet_agent.rules.failures import Cancelled, Failed
from jetfleet_agent.rules.steps import Activate, Need, Work
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.slots import Slots
from jetfleet_agent.state.switch_lock import SwitchLock, TogetherLock
from jetfleet_agent.work.hooks import run_hook
from jetfleet_agent.work.worker import RunningStep
from jetfleet_client import wire
from jetfleet_client.connection import Connection
from jetfleet_client.errors import InferenceError, Unavailable
from jetfleet_protocol.failures import step_failure
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.program import notify_systemd
from jetfleet_protocol.samples import read_samples

log = logging.getLogger(__name__)

LOCK_PATIENCE_S = 1


class ActivationFailed(Failed):
    """Says which of the activations that belong together has failed."""

    def __init__(self, step: Activate, failed: Failed) -> None:
        super().__init__(failed.kind, str(failed))
        self.step = step


class Switch:
    def __init__(
        self,
        config: Config,
        serving: ServingProcess,
        slots: Slots,
        cache: Cache,
        lock: SwitchLock,
        blocks: TogetherLock,
    ) -> None:
        self._blocks = blocks
        self._serving, self._slots, self._cache, self._lock = serving, slots, cache, lock
        self._config, self._unload_first = config, config.swap == "unload-first"

    def activate(self, step: Activate) -> None:
        """Load the engines, record them as active, then swap.

        If this is cut off, the record decides which engines serve.
        """
        with _blaming(step), self._serving.connect() as connection, ExitStack() as stack:
            models = _call(connection, {"op": "models"})["models"]
            replaces = any(models.get(each.manifest.name, {}).get("state") == "serving" for each in step.activations)
            if replaces and not step.reversion:  # the application may have taken its lock since this was planned
                stack.enter_context(self._lock.taken(_for_at_most(LOCK_PATIENCE_S)))
            for each in step.activations if self._unload_first else ():
                _call(connection, {"op": "suspend", "model": each.manifest.name})
            self._cache.drop_from_page_cache()
            for each in step.activations:
                with _blaming(each):
                    entry = self._slots.serving_entry(each.manifest, each.engine)
                    _call(
                        connection, {"op": "prepare", "model": each.manifest.name, "entry": entry}, self._warm_up(each)
                    )
            try:
                self._show(step.activations)
                self._slots.activate(step)
            except OSError:
                self._show_old(step.activations)
                raise
            with self._blocks.between_blocks():
                _call(connection, {"op": "sync"})
        for each in step.activations:
            self._cache.touch([each.engine.build, *(file.sha256 for file in each.manifest.files)])

    def deactivate(self, name: str) -> None:
        self._slots.deactivate(name)
        with self._blocks.between_blocks(), suppress(InferenceError), self._serving.connect() as connection:
            _call(connection, {"op": "sync"})

    @contextmanager
    def room_for_second_engine(self, running: RunningStep) -> Iterator[None]:
        """Unload the old engine for as long as this lasts, on a device where two do not fit."""

        def keep_waiting() -> None:
            running.progress("waiting for the application's switch lock", None)
            running.stop_if_cancelled()
            if not self._must_respect_hold(running.step):
                raise Cancelled  # it is planned again at once

        with ExitStack() as stack:
            if self._unload_first and self._must_respect_hold(running.step):
                stack.enter_context(self._lock.taken(keep_waiting))
            with suppress(InferenceError):  # with no serving process there is room anyway
                if self._unload_first and running.step.need is not Need.SPARE:  # a spare is not worth an outage
                    stack.enter_context(self._serving.connect()).call(
                        {"op": "suspend", "model": running.step.manifest.name}
                    )
            yield

    def _must_respect_hold(self, step: Work) -> bool:
        """Say whether an application's hold must delay this step.

        It protects no model that is down or being reverted.
        """
        slot = self._slots.current.get(step.manifest.name)
        if step.need is Need.RESTORE:
            return bool(slot and slot.manifest == step.manifest and self._serving.was_serving(step.manifest.name))
        return step.need is Need.UPDATE

    def _show(self, steps: list[Activate]) -> None:
        """Point current/ at the engines and run the hooks. If one fails, do both again for the old engines."""
        for step in steps:
            self._slots.links.show(step.manifest, step.engine)
        for done, step in enumerate(steps, 1):
            try:
                self._run_hook(step.manifest)
            except Failed as failed:
                # There is nowhere further back to go from a rollback, or from an engine that an upgrade made useless.
                if step.going_back or step.need is Need.RESTORE:
                    log.error("%s", failed)
                    continue
                self._show_old(steps[:done])
                raise ActivationFailed(step, failed) from None

    def _show_old(self, steps: list[Activate]) -> None:
        self._slots.mirror()
        for old in filter(None, (self._slots.current.get(each.manifest.name) for each in steps)):
            with suppress(Failed):
                self._run_hook(old.manifest)

    def _run_hook(self, manifest: Manifest) -> None:
        if (settings := self._config.for_model(manifest.name)).hook:
            with _watchdog_reset():
                run_hook(settings.hook, manifest, self._slots.links.path(manifest.name), settings.hook_deadline_s)

    def _warm_up(self, step: Activate) -> dict[str, wire.Tensor]:
        """Return the first sample, to warm the engine with.

        If it is damaged, return none, so that a rollback still works.
        """
        try:
            path = self._cache.verified_path(step.manifest.proof.samples)
            with closing(read_samples(path, step.manifest)) as samples:
                return {name: wire.from_array(array) for name, array in next(samples).items()}
        except Failed:
            return {}


@contextmanager
def _blaming(step: Activate) -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise ActivationFailed(step, Failed("crash", f"The engine could not be loaded for serving. {error}")) from None
    except InferenceError as error:
        raise ActivationFailed(step, Failed(step_failure(error.kind), str(error))) from None


def _call(connection: Connection, header: dict[str, Any], tensors: dict[str, wire.Tensor] | None = None) -> Any:
    with _watchdog_reset():
        return connection.call(header, tensors)[0]


@contextmanager
def _watchdog_reset() -> Iterator[None]:
    """Reset systemd's watchdog after one wait of an activation, which runs on the loop that otherwise does that.

    Each wait has a deadline that is shorter than the watchdog's, but together they can be longer.
    """
    try:
        yield
    finally:
        notify_systemd("WATCHDOG=1")


def _for_at_most(seconds: float) -> Callable[[], None]:
    deadline = time.monotonic() + seconds

    def keep_waiting() -> None:
        if time.monotonic() > deadline:
            raise Cancelled

    return keep_waiting
