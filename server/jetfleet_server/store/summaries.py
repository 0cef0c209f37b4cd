"""Keep an order and totals over the fleet in memory, reading again only the devices that have changed."""

import bisect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from sqlmodel import Session

from jetfleet_server.store.changes import Follower, Ids


class Entry(NamedTuple):
    """What one device adds to a summary."""

    device: str
    rank: tuple[Any, ...] = ()  # its place in the order, before its id
    counts: Mapping[Any, int] = {}
    value: Any = None


Load = Callable[[Session, Ids], Iterable[Entry]]  # a device that it leaves out is not in the summary


class Summary:
    def __init__(self, changed: Follower) -> None:
        self.entries: dict[str, Entry] = {}
        self.order: list[tuple[Any, ...]] = []  # each ends with a device's id
        self.totals: Counter[Any] = Counter()
        self.lock, self.changed = threading.Lock(), changed

    def update(self, ids: Ids, loaded: Iterable[Entry]) -> None:
        if ids is None:
            self.entries, self.order, self.totals = {}, [], Counter()
        fresh = {entry.device: entry for entry in loaded}
        for device in {*(ids or ()), *fresh}:
            if (old := self.entries.get(device)) == (new := fresh.get(device)):
                continue
            if old:
                del self.entries[device], self.order[bisect.bisect_left(self.order, (*old.rank, device))]
                self.totals.subtract(old.counts)
                for key in (key for key in old.counts if not self.totals[key]):
                    del self.totals[key]
            if new:
                self.entries[device] = new
                bisect.insort(self.order, (*new.rank, device))
                self.totals.update(new.counts)
