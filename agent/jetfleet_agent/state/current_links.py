"""current/NAME: the active plan and labels at a path that never changes, for programs that load engines themselves."""

import json
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from jetfleet_agent.rules.engines import Engine, Slot
from jetfleet_agent.state.layout import Layout
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.storage import link_or_copy, move_durably, write_atomically

PLAN, LABELS, DESCRIPTION = "model.plan", "labels.txt", "model.json"


class CurrentLinks:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def path(self, name: str) -> Path:
        return self._layout.current / name

    def show(self, manifest: Manifest, engine: Engine) -> None:
        """Point the model's link at an engine.

        A reader that resolves it once gets a plan and labels that belong together.
        """
        folder, link = (
            self._layout.shown / f"{manifest.name}-{manifest.version}-{engine.build}",
            self.path(manifest.name),
        )
        if not folder.exists():
            self._assemble(draft := folder.with_name(".draft"), manifest, engine)
            move_durably(draft, folder)
        if link.resolve() != folder.resolve():
            (new := link.with_name(".link")).unlink(missing_ok=True)
            new.symlink_to(os.path.relpath(folder, link.parent))
            new.replace(link)

    def mirror(self, slots: Mapping[str, Slot]) -> None:
        """Make the links match these slots, and remove all others."""
        for link in self._layout.current.iterdir():
            if link.name not in slots:
                link.unlink()
        for slot in slots.values():
            if (self._layout.plans / slot.engine.plan).exists():
                self.show(slot.manifest, slot.engine)
        in_use = {link.resolve() for link in self._layout.current.iterdir()}
        for folder in self._layout.shown.iterdir():
            if folder.resolve() not in in_use:
                shutil.rmtree(folder)

    def _assemble(self, folder: Path, manifest: Manifest, engine: Engine) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        for part in (self._layout.plans / engine.plan).iterdir():
            link_or_copy(part, folder / (PLAN if part.name == "plan" else part.name))
        if labels := manifest.task.labels:
            link_or_copy(self._layout.files / labels.sha256, folder / LABELS)
        described = manifest.model_dump(mode="json", include={"name", "version", "inputs", "outputs", "task"})
        described |= {"engine": engine.plan, "precision": engine.precision}
        write_atomically(folder / DESCRIPTION, json.dumps(described, indent=2).encode())
