"""Switching a model to an engine that has passed its check."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from jetfleet_agent.config import Config
from jetfleet_agent.rules.failures import Failed
from jetfleet_agent.rules.steps import Activate
from jetfleet_agent.runtime.serving import ServingProcess
from jetfleet_agent.state.cache import Cache
from jetfleet_agent.state.slots import Slots
from jetfleet_client import wire
from jetfleet_client.errors import InferenceError, Unavailable
from jetfleet_protocol.preprocessing import read_samples


class Switch:
    def __init__(self, config: Config, serving: ServingProcess, slots: Slots, cache: Cache) -> None:
        self._serving, self._slots, self._cache = serving, slots, cache
        self._unload_first = config.swap == "unload-first"

    def activate(self, step: Activate) -> None:
        """Load, then record, then swap. Cut off before the record, the old engine stays; after it, the new one."""
        manifest = step.manifest
        entry = self._slots.serving_entry(manifest, step.engine)
        try:
            with self._serving.connect() as connection:
                if self._unload_first:
                    connection.call({"op": "suspend", "model": manifest.name})
                connection.call({"op": "prepare", "model": manifest.name, "entry": entry}, self._warm_up(step))
                self._slots.activate(manifest, step.engine)
                connection.call({"op": "sync"})
        except Unavailable as error:
            raise Failed("crash", f"The engine could not be loaded for serving. {error}") from None
        except InferenceError as error:
            raise Failed(error.kind, str(error)) from None
        self._cache.touch([step.engine.build, *(file.sha256 for file in manifest.files)])

    @contextmanager
    def room_for_second_engine(self, name: str) -> Iterator[None]:
        """Where two do not fit, unload the old one for as long as this lasts."""
        connection = None
        with suppress(InferenceError):  # with no serving process there is room anyway
            if self._unload_first:
                connection = self._serving.connect()
                connection.call({"op": "suspend", "model": name})
        try:
            yield
        finally:
            if connection:
                connection.close()

    def _warm_up(self, step: Activate) -> dict[str, wire.Tensor]:
        """The first sample. Without it the first request is slower, which must not stop a rollback."""
        try:
            path = self._cache.verified_path(step.manifest.proof.samples)
            with closing(read_samples(path, step.manifest)) as samples:
                return {name: wire.from_array(array) for name, array in next(samples).items()}
        except Failed:
            return {}
