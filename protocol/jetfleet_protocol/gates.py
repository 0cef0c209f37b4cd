"""Whether a version that has passed its check is also fit in service. The server and the device both judge by this."""

from pydantic import Field

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.status import Failure, Health
from jetfleet_protocol.wording import rounded

LEAST_ERRORS_EARLY = 10  # one early error would look like a high rate
LEAST_SLOWDOWN_MS = 1.0  # below this, the ratio is mostly noise


class Gates(Value):
    """How much worse than the version before it a version may be."""

    max_error_rate: float = Field(ge=0, le=1)
    max_slowdown: float = Field(ge=1)

    def is_too_slow(self, before_ms: float, after_ms: float) -> bool:
        return after_ms > before_ms * self.max_slowdown and after_ms - before_ms > LEAST_SLOWDOWN_MS


def unfit(gates: Gates, health: Health | None, final: bool) -> Failure | None:
    """The verdict during a soak, or at its end."""
    if health is None:
        return None
    if health.crashes:
        return Failure.of(
            kind="crashed",
            cause="The serving process died or hung while running it.",
            remedy="`jetfleet device logs` shows what the serving process logged before it ended.",
        )
    return too_many_errors(gates, health, final) or (too_slow(gates, health) if final else None)


def too_many_errors(gates: Gates, health: Health, final: bool) -> Failure | None:
    usual_rate = health.before.error_rate if health.before else 0
    too_many = health.errors > health.requests * (usual_rate + gates.max_error_rate)
    if too_many and (final or health.errors >= LEAST_ERRORS_EARLY):
        return Failure.of(
            kind="errors",
            cause=f"{health.errors} of {health.requests} requests failed, against {usual_rate:.1%} before.",
            remedy="Check `jetfleet device logs` and the application's inputs, or raise --max-error-rate.",
        )
    return None


def too_slow(gates: Gates, health: Health) -> Failure | None:
    if times := health.latencies:
        before, after, source = times
        if gates.is_too_slow(before, after):
            return Failure.of(
                kind="slow",
                cause=f"It takes {rounded(after)} ms {source}{health.around}, "
                f"and the version before it took {rounded(before)} ms.",
                remedy=f"If that will do, raise --max-slowdown from {gates.max_slowdown:g}.",
            )
    return None
