"""Whether a version that has passed its check is also fit in service, on one device."""

from jetfleet_protocol.status import Failure, Health
from jetfleet_server.rules.rollout.policy import Policy

LEAST_ERRORS_EARLY = 10  # in mid-soak, one early error would look like a high rate
LEAST_SLOWDOWN_MS = 1.0  # below this, the ratio is mostly noise


def unfit(policy: Policy, health: Health | None, final: bool) -> Failure | None:
    if health is None:
        return None
    if health.crashes:
        return Failure(
            kind="crashed",
            cause="The serving process died while running it.",
            remedy="`jetfleet device logs` has the serving process's last words.",
        )
    usual_rate = health.before.error_rate if health.before else 0
    too_many = health.errors > health.requests * (usual_rate + policy.error_rate_limit)
    if too_many and (final or health.errors >= LEAST_ERRORS_EARLY):
        return Failure(
            kind="errors",
            cause=f"{health.errors} of {health.requests} requests failed, against {usual_rate:.1%} before.",
            remedy="Check `jetfleet device logs` and the application's inputs, or raise --max-error-rate.",
        )
    if final and (times := health.latencies):
        before, after, source = times
        if after > before * policy.slowdown_limit and after - before > LEAST_SLOWDOWN_MS:
            return Failure(
                kind="slow",
                cause=f"It takes {after:.3g} ms {source}, and the version before it took {before:.3g} ms.",
                remedy=f"If that will do, raise --max-slowdown from {policy.slowdown_limit:g}.",
            )
    return None
