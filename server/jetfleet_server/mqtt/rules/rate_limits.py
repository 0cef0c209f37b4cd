"""How much one sender may send."""


class Bucket:
    """A token bucket, which holds up to `burst` and refills at `rate` a second."""

    def __init__(self, rate: float, burst: float, now: float) -> None:
        self._rate, self._burst, self._level, self._at = rate, burst, burst, now

    def level(self, now: float) -> float:
        self._level, self._at = min(self._burst, self._level + (now - self._at) * self._rate), now
        return self._level

    def take(self, cost: float, now: float) -> bool:
        if enough := self.level(now) >= cost:
            self._level -= cost
        return enough

    def charge(self, cost: float, now: float) -> None:
        """Take tokens, even if that leaves the level below zero."""
        self._level = self.level(now) - cost


MAX_BYTES = {"status": 256 << 10, "records": 512 << 10, "captures": 512 << 10, "offline": 1 << 10, "fetch": 1 << 10}
STORED = ("status", "records", "captures", "held", "revocations")
STORED_BURST_BYTES = 48 << 20
LEAST_STORED_BYTES = 4 << 10
NOISE_PER_S, NOISE_BURST = 2000, 20_000  # in small messages
REFUSED_NOISE = 20


class RateLimit:
    """One device's limits. An agent backs off when it is refused, so a sender that keeps on is counted as flooding."""

    def __init__(self, stored_bytes_per_s: float, now: float) -> None:
        self._stored = Bucket(stored_bytes_per_s, STORED_BURST_BYTES, now)
        self._noise = Bucket(NOISE_PER_S, NOISE_BURST, now)

    def admits(self, kind: str, size: int, now: float) -> bool:
        fits = size <= MAX_BYTES.get(kind, size)
        fits = fits and (kind not in STORED or self._stored.take(max(size, LEAST_STORED_BYTES), now))
        self._noise.charge(1 if fits and kind in STORED else 1 + size / 4096, now)
        return fits

    def refuse(self, size: int, now: float) -> None:
        self._noise.charge(REFUSED_NOISE + size / 1024, now)

    def floods(self, now: float) -> bool:
        return self._noise.level(now) < 0
