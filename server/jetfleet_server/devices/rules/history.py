"""Turn a device's recorded changes into periods, and find what caused each version to serve."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

MODEL, PLATFORM, AGENT, SETTING, LABEL, ENROLMENT = "model", "platform", "agent", "setting", "label", "enrolment"
ASSIGNED, RESTORED = "assigned", "restored"  # what the server decided, by a rollout or by undoing one
REVOKED = "revoked"
DATING_ERROR = timedelta(seconds=5)  # an event is dated by its age, and may seem older than its cause


class Fact(NamedTuple):
    at: datetime
    kind: str
    subject: str
    value: str
    rollout: int | None
    who: str


class Span(NamedTuple):
    fact: Fact
    end: datetime | None
    cause: Fact | None  # for a version, the server's decision
    is_return: bool = False  # the device went back by itself


def spans(facts: Iterable[Fact]) -> list[Span]:
    """`facts` come oldest first. A version is recorded from an event and from a status, and the earlier counts."""
    series, decisions, revoked = defaultdict[tuple[str, str], list[Fact]](list), defaultdict(list), None
    for fact in facts:
        if fact.kind in (ASSIGNED, RESTORED):
            decisions[fact.subject].append(fact)
        elif not (own := series[fact.kind, fact.subject]) or own[-1].value != fact.value or fact.kind == ENROLMENT:
            own.append(fact)
        revoked = fact.at if (fact.kind, fact.value) == (ENROLMENT, REVOKED) else revoked
    found = []
    for (kind, subject), own in series.items():
        last: Fact | None = None
        for fact, end in zip(
            own, [*(later.at for later in own[1:]), None if kind == ENROLMENT else revoked], strict=True
        ):
            cause = _cause(fact, decisions[subject]) if kind == MODEL else None
            is_older = last and (cause.at < last.at if cause else fact.value)  # than what it had just been given
            found.append(Span(fact, end, cause, bool(is_older and fact.value)))
            last = cause
    return sorted(found, key=lambda span: span.fact.at)


def _cause(fact: Fact, decisions: Sequence[Fact]) -> Fact | None:
    fitting = [each for each in decisions if each.value == fact.value and each.at <= fact.at + DATING_ERROR]
    return next((each for each in reversed(fitting) if each.at <= fact.at), fitting[0] if fitting else None)
