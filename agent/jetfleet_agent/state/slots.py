"""active.json: which engine serves each model. Replacing this one file is what switches a model."""

import json
import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from jetfleet_agent.config import Config
from jetfleet_agent.rules.engines import Engine, Slot
from jetfleet_agent.rules.steps import Activate, Deactivate
from jetfleet_agent.rules.switching import slot_after
from jetfleet_agent.rules.thresholds import with_thresholds
from jetfleet_agent.state.current_links import CurrentLinks
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.jobs import Thresholds
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.storage import write_atomically
from jetfleet_protocol.tensors import read_series

log = logging.getLogger(__name__)


class Slots:
    def __init__(self, layout: Layout, config: Config) -> None:
        self._layout, self._config, self.links = layout, config, CurrentLinks(layout)
        self.current: Mapping[str, Slot] = {}
        self.thresholds: Mapping[str, Thresholds] = {}
        try:
            content = json.loads(stored := layout.active.read_bytes())
            slots = content["slots"]
            self.thresholds = {own["model"]: Thresholds.model_validate(own) for own in content.get("thresholds", ())}
            self.current = {name: self._with_reference(Slot.model_validate(slot)) for name, slot in slots.items()}
            if stored != self._content(self.current):  # agent.toml has changed
                self._write(self.current)
        except FileNotFoundError:
            pass
        except OSError as error:
            log.error("Cannot use %s: %s", layout.active, error)
        except (ValueError, KeyError):
            log.error("%s is damaged. The models of the last signed document are activated again.", layout.active)
        self.mirror()

    def activate(self, step: Activate) -> None:
        """Record the step and its others in one write, so that a power cut leaves all of them done or none."""
        removed, names = (
            {other.name for other in step.others if isinstance(other, Deactivate)},
            [each.manifest.name for each in step.activations],
        )
        slots = {name: slot for name, slot in self.current.items() if name not in removed}
        for name, each in zip(names, step.activations, strict=True):
            partners = tuple(other for other in names if other != name)
            slots[name] = self._with_reference(slot_after(each, self.current.get(name), time.time(), partners))
        self._write(slots)

    def deactivate(self, name: str) -> None:
        self._write({other: slot for other, slot in self.current.items() if other != name})

    def set_thresholds(self, wanted: Iterable[Thresholds]) -> None:
        """They lie in the same file, so that the serving process has them with no agent and no network."""
        before, self.thresholds = self.thresholds, {own.model: own for own in wanted}
        try:
            if self.thresholds != before:
                self._write(self.current)
        except OSError:  # a full disk is reported elsewhere, and the next turn tries again
            self.thresholds = before

    def in_force(self, manifest: Manifest) -> Manifest:
        """Return the version with this device's thresholds, for decoding its answers."""
        if own := self.thresholds.get(manifest.name):
            with suppress(OSError, UnicodeError):  # the serving process refuses a model whose labels are lost
                labels = manifest.task.labels
                return with_thresholds(manifest, own, lines_of(self._layout.files / labels.sha256) if labels else ())
        return manifest

    def serving_entry(self, manifest: Manifest, engine: Engine) -> dict[str, Any]:
        """All that the serving process needs to know, in a form that takes no pydantic to read."""
        return {
            "version": manifest.version,
            "build": engine.build,
            "engine": engine.plan,
            "folder": f"{self._layout.plans.name}/{engine.plan}",
            "fingerprint": engine.fingerprint,
            "interface": interface_of(manifest),
            "build_only": self._config.for_model(manifest.name).build_only,
            "task": manifest.task.for_client(),
            "labels": manifest.task.labels and f"{self._layout.files.name}/{manifest.task.labels.sha256}",
            "picture_inputs": manifest.picture_inputs,
        }

    def mirror(self) -> None:
        """Bring current/ back to what is recorded, as after a switch that was cut off."""
        try:
            self.links.mirror(self.current)
        except OSError as error:
            log.error("Cannot update %s: %s", self._layout.current, error)

    def _with_reference(self, slot: Slot) -> Slot:
        """Note which outputs may hold infinity, as a mask does."""
        if slot.infinite is not None:
            return slot
        try:
            answers = read_series(self._layout.files / slot.manifest.proof.expected.sha256)
            names = {name for answer in answers for name, array in answer.items() if np.isinf(array).any()}
        except Exception as error:  # zipfile and NumPy have many, and a damaged file must not stop a rollback
            log.warning("Cannot read the expected outputs of %s: %s", slot.manifest.reference, error)
            return slot
        return slot.model_copy(update={"infinite": tuple(sorted(names))})

    def _write(self, slots: Mapping[str, Slot]) -> None:
        write_atomically(self._layout.active, self._content(slots))
        self.current = slots
        self.mirror()

    def _content(self, slots: Mapping[str, Slot]) -> bytes:
        content = {
            "serving": {
                name: self.serving_entry(self.in_force(slot.manifest), slot.engine) | {"infinite": slot.infinite}
                for name, slot in slots.items()
            },
            "slots": {name: slot.model_dump(mode="json") for name, slot in slots.items()},
        }
        thresholds = [own.model_dump(mode="json") for own in self.thresholds.values()]
        return json.dumps(content | {"thresholds": thresholds} if thresholds else content).encode()


@lru_cache(maxsize=8)
def lines_of(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines()


def interface_of(manifest: Manifest) -> dict[str, Any]:
    tensors = manifest.model_dump(mode="json", include={"inputs", "outputs"})
    return tensors | manifest.recipe.model_dump(mode="json", include={"profiles", "dla_core"})
