"""What each shadow has found so far, kept so that a power cut does not start it again."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from jetfleet_protocol.quality import ShadowReport
from jetfleet_protocol.storage import write_atomically

KEPT = 32
REPORTS = TypeAdapter(dict[str, ShadowReport])


class Shadows:
    """One thread writes. `current` is replaced whole, so others read it without a lock."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.current: Mapping[str, ShadowReport] = {}  # by their steps' work
        with suppress(OSError, ValidationError):
            self.current = REPORTS.validate_json(path.read_bytes())

    def save(self, work: str, report: ShadowReport) -> None:
        others = [item for item in self.current.items() if item[0] != work]
        self.current = reports = dict([*others[1 - KEPT :], (work, report)])
        with suppress(OSError):
            write_atomically(self._path, REPORTS.dump_json(reports))
