"""Turn TensorRT's nested phases into one share of the build, which only goes forward."""

from typing import Dict, Optional


class _Phase:
    def __init__(self, start: float, width: float, count: int) -> None:
        self.start, self.step_width, self.completed = start, width / max(1, count), 0
        self.end = start + width

    @property
    def position(self) -> float:
        return min(self.end, self.start + self.completed * self.step_width)


class Phases:
    def __init__(self) -> None:
        self.done = 0.0
        self._phases: Dict[Optional[str], _Phase] = {}

    def start(self, name: str, parent: Optional[str], count: int) -> None:
        """Begin a phase. It fills the step that its parent is at."""
        outer = self._phases.get(parent)
        start, width = (outer.position, min(outer.step_width, outer.end - outer.position)) if outer else (0.0, 1.0)
        self._phases[name] = _Phase(start, width, count)

    def complete(self, name: str, step: int) -> bool:
        """Count a step, and return whether the share has grown by enough to report."""
        phase = self._phases.get(name)
        if phase is None:
            return False
        phase.completed = step + 1
        before, self.done = self.done, max(self.done, round(phase.position, 2))
        return self.done > before
