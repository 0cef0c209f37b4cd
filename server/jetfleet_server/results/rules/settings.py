"""Decide which of several settings is in force on a device: of those that match it, the newest."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.jobs import MAX_JOBS, Capturing, Job, Reporting, Thresholds
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.wording import lasting
from jetfleet_server.devices.rules.selectors import PLATFORM_FACTS, RESERVED, Facts, Term, matches

JOB, REPORTING, THRESHOLD = "job", "reporting", "threshold"


class Key(NamedTuple):
    kind: str
    name: str
    label: str = ""

    @property
    def title(self) -> str:
        if self.kind == THRESHOLD:
            return f"threshold of {self.name}" + f" for {self.label}" * bool(self.label)
        return {JOB: "job", REPORTING: "single results of", CAPTURE: "captures of"}[self.kind] + f" {self.name}"


class Rule(NamedTuple):
    id: int
    key: Key
    terms: Sequence[Term]
    spec: str | None  # as JSON; None turns it off
    adopted: Mapping[str, str | None]


class Choice(NamedTuple):
    rule: int
    spec: str


class RuleIndex:
    """Rules by a label or id that they require, so that a device is not checked against those of every other site."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules: dict[tuple[str, str] | None, list[Rule]] = defaultdict(list)
        for rule in rules:
            term = next(filter(_is_exact, rule.terms), None)
            required = [(term.key, value) for value in term.values] if term else [None]
            for fact in (*required, *(("id", device) for device in rule.adopted)):
                self._rules[fact].append(rule)

    def in_force(self, facts: Facts) -> dict[Key, Choice]:
        near = {rule.id: rule for fact in (None, *facts.items()) for rule in self._rules.get(fact, ())}
        device, chosen = facts["id"], {}
        for _, rule in sorted(near.items()):
            if device in rule.adopted or matches(rule.terms, facts):
                chosen[rule.key] = (rule.id, rule.adopted.get(device, rule.spec))
        return {key: Choice(number, spec) for key, (number, spec) in sorted(chosen.items()) if spec is not None}


def _is_exact(term: Term) -> bool:
    is_pattern = term.key == "id" and any(set(value) & set("*?[") for value in term.values)
    return term.relation == "=" and term.key not in PLATFORM_FACTS and not is_pattern


def may_overlap(one: Sequence[Term], other: Sequence[Term]) -> bool:
    """Only selectors that want different values of one label are known to have no device in common."""
    wanted = [(a, b) for a in one for b in other if a.key == b.key not in RESERVED and a.relation == b.relation == "="]
    return all(set(a.values) & set(b.values) for a, b in wanted)


def surplus_jobs(chosen: Mapping[Key, Choice]) -> set[Key]:
    """A new label can give a device more jobs than it may have. The oldest go on running."""
    return set(sorted((key for key in chosen if key.kind == JOB), key=lambda key: chosen[key].rule)[MAX_JOBS:])


def for_document(chosen: Mapping[Key, Choice]) -> dict[str, Any]:
    surplus = surplus_jobs(chosen)

    def specs(kind: str) -> list[str]:
        return [choice.spec for key, choice in chosen.items() if key.kind == kind and key not in surplus]

    scores: dict[str, dict[str, float]] = {}
    for key in (key for key in chosen if key.kind == THRESHOLD):
        scores.setdefault(key.name, {})[key.label] = json.loads(chosen[key].spec)
    return {
        "jobs": tuple(map(Job.model_validate_json, specs(JOB))),
        "reporting": tuple(map(Reporting.model_validate_json, specs(REPORTING))),
        "capturing": tuple(map(Capturing.model_validate_json, specs(CAPTURE))),
        "thresholds": tuple(
            Thresholds(model=m, threshold=own.pop("", None), by_class=own) for m, own in scores.items()
        ),
    }


def in_document(document: Desired) -> dict[Key, str]:
    specs: tuple[Reporting | Capturing, ...] = (*document.jobs, *document.reporting, *document.capturing)
    found = {key_of(spec): spec.model_dump_json() for spec in specs}
    for own in document.thresholds:
        scores = {"": own.threshold, **own.by_class}
        found |= {Key(THRESHOLD, own.model, label): json.dumps(s) for label, s in scores.items() if s is not None}
    return found


def key_of(spec: Job | Reporting | Capturing) -> Key:
    if isinstance(spec, Capturing):
        return Key(CAPTURE, spec.model)
    return Key(JOB, spec.name) if isinstance(spec, Job) else Key(REPORTING, spec.model)


def described(kind: str, spec: str | None) -> str:
    if spec is None or kind == THRESHOLD:
        return spec or "off"
    if kind == CAPTURE:
        wanted = Capturing.model_validate_json(spec)
        return f"scores from {wanted.min_score:g} to {wanted.max_score:g}, at most {wanted.per_day} a day"
    sent = share_sent(Reporting.model_validate_json(spec))
    if kind == REPORTING:
        return sent
    job = Job.model_validate_json(spec)
    return f"{job.model} on {job.source}, {schedule_of(job)}, sends {sent}"


def schedule_of(job: Job) -> str:
    return job.cron or f"every {lasting(job.every_s or 0)}"


def share_sent(reporting: Reporting) -> str:
    scoring = "" if reporting.min_score is None else f" scoring {reporting.min_score:g} or more"
    return f"{reporting.sample * 100:g}%{scoring}"
