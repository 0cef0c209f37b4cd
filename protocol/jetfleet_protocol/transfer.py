"""Which chunks of a file to ask for, and when. The receiver pulls, so it sets the pace and can resume."""

from collections import deque

from jetfleet_protocol.manifest import File
from jetfleet_protocol.messages import MAX_CHUNK_BYTES, Fetch

MIN_WINDOW_BYTES = 16 << 10
MAX_WINDOW_BYTES = 8 * MAX_CHUNK_BYTES
CHUNKS_PER_WINDOW = 8
HORIZON_S = 1.0
FIRST_PATIENCE_S = 4.0
MAX_PATIENCE_S = 60.0


class Pull:
    """A download that keeps about a second of the link in flight: enough to fill it, and little enough for a rollback
    to pass.
    """

    def __init__(self, file: File, held_bytes: int, now: float, bytes_per_s: float | None = None) -> None:
        self.received = held_bytes
        self.window = 4 * MIN_WINDOW_BYTES
        self._file = file
        self._requested = held_bytes
        self._in_flight: deque[tuple[float, int]] = deque()  # when asked, and how much was held then
        self._shortest_trip_s = float("inf")
        self._patience_s = FIRST_PATIENCE_S
        self._last_progress = now
        self._rewound_at: int | None = None
        self._bytes_per_s, self._paid_until = bytes_per_s, now

    @property
    def done(self) -> bool:
        return self.received >= self._file.size

    def due(self, now: float) -> list[Fetch]:
        """The requests to send now."""
        if self._requested > self.received and now - self._last_progress > self._patience_s:
            self.window = max(MIN_WINDOW_BYTES, self.window // 2)
            self._patience_s = min(MAX_PATIENCE_S, 2 * self._patience_s)
            self.rewind(now)
        fetches = []
        while (
            self._requested < self._file.size
            and self._requested - self.received < self.window
            and now >= self._paid_until
        ):
            if self._requested == self.received:  # nothing was in flight, so the timeout starts now
                self._last_progress = now
            length = min(self.window // CHUNKS_PER_WINDOW, self._file.size - self._requested)
            fetches.append(Fetch(sha256=self._file.sha256, offset=self._requested, length=length))
            self._in_flight.append((now, self.received))
            self._requested += length
            if self._bytes_per_s:
                self._paid_until = max(self._paid_until, now - HORIZON_S) + length / self._bytes_per_s
        return fetches

    def accept(self, offset: int, data: bytes, now: float) -> bytes:
        """Take a chunk, and return the part of it that extends the file."""
        if offset > self.received:
            # A chunk was lost. Ask again once, not once for each chunk that was behind it.
            if self._rewound_at != self.received:
                self.rewind(now)
            return b""
        fresh = data[self.received - offset : self._file.size - offset]
        if fresh:
            self.received += len(fresh)
            self._requested = max(self._requested, self.received)
            self._last_progress = now
            self._adapt(now)
        return fresh

    def rewind(self, now: float) -> None:
        """Treat everything in flight as lost."""
        self._requested = self._rewound_at = self.received
        self._in_flight.clear()
        self._last_progress = now

    def _adapt(self, now: float) -> None:
        if not self._in_flight:
            return
        asked_at, held_then = self._in_flight.popleft()
        trip_s = max(now - asked_at, 1e-6)
        self._shortest_trip_s = min(self._shortest_trip_s, trip_s)
        self._patience_s = min(MAX_PATIENCE_S, max(FIRST_PATIENCE_S, 3 * trip_s))
        rate = (self.received - held_then) / trip_s
        # A satellite's round trip alone can exceed the horizon.
        ideal = min(rate * max(HORIZON_S, 2 * self._shortest_trip_s), 2 * self.window)
        self.window = int(min(MAX_WINDOW_BYTES, max(MIN_WINDOW_BYTES, (3 * self.window + ideal) / 4)))
