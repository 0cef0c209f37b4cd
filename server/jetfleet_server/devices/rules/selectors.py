"""Choosing devices by their labels, and by facts about them."""

import fnmatch
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.names import checked_name
from jetfleet_protocol.status import Platform
from jetfleet_protocol.wording import some

Facts = Mapping[str, str]

VERSIONS, NAMES = ("jetpack", "l4t", "tensorrt"), ("module", "gpu", "backend")
PLATFORM_FACTS = (*VERSIONS, *NAMES)
RESERVED = ("id", *PLATFORM_FACTS)
ORDERINGS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
MAX_SELECTOR_CHARS = 20_000

_SET = re.compile(r"\s*([\w.-]+)\s+(in|not\s*in)\s*\(([^()]*)\)\s*(?:,|$)", re.I)
_COMPARISON = re.compile(r"\s*([\w.-]+)\s*(!=|==|>=|<=|=|>|<)([^,]*)(?:,|$)")


class Term(NamedTuple):
    key: str
    relation: str  # =, != or an ordering
    values: tuple[str, ...]

    def holds(self, facts: Facts) -> bool:
        fact = facts.get(self.key)
        if fact is None:  # a label can be absent; a fact may only be unknown so far
            return self.relation == "!=" and self.key not in RESERVED
        if self.relation in ORDERINGS:
            bound = _numbers(self.values[0])
            return bool(ORDERINGS[self.relation](_numbers(fact)[: len(bound)], bound))
        return any(self._is(fact, value) for value in self.values) == (self.relation == "=")

    def _is(self, fact: str, value: str) -> bool:
        if self.key in VERSIONS:
            return _numbers(fact)[: len(_numbers(value))] == _numbers(value)
        if self.key in NAMES:
            return value.lower() in fact.lower()
        return fnmatch.fnmatchcase(fact, value) if self.key == "id" else fact == value


def facts_of(device: str, labels: Facts, of_platform: Facts) -> Facts:
    return {**labels, "id": device, **of_platform}


def platform_facts(platform: Platform | None) -> dict[str, str]:
    known: dict[str, str | None] = {
        name: getattr(platform, name) for name in PLATFORM_FACTS if platform and name != "tensorrt"
    }
    known["tensorrt"] = platform.version if platform and platform.tensorrt else None
    return {name: value for name, value in known.items() if value}


def parse_pair(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise JetfleetError(f"{text[:80]!r} is not a label.", "Write it as key=value, as in site=berlin.")
    return key, value


def parse_labels(texts: Iterable[str]) -> dict[str, str]:
    return {checked_name(key, "label's key"): value for key, value in map(parse_pair, texts)}


def parse_label_changes(texts: Sequence[str]) -> dict[str, str | None]:
    """KEY=VALUE sets a label, and KEY- removes one."""
    removals = [text for text in texts if text.endswith("-") and "=" not in text]
    return {**dict.fromkeys(key[:-1] for key in removals), **parse_labels(t for t in texts if t not in removals)}


def parse(text: str) -> list[Term]:
    """Parse a selector: terms joined by commas, all of which must hold."""
    if len(text) > MAX_SELECTOR_CHARS:
        raise JetfleetError(f"A selector may have {MAX_SELECTOR_CHARS} characters.", "Label the devices instead.")
    terms, at = [], 0
    while text[at:].strip():
        found = _SET.match(text, at) or _COMPARISON.match(text, at)
        values = tuple(filter(None, (value.strip() for value in found[3].split(",")))) if found else ()
        if not (found and values):
            raise JetfleetError(
                f"{text[at:][:80].strip()!r} is not a selector.",
                "Write site=berlin, site!=berlin, 'site in (berlin,osaka)' or 'jetpack>=6'.",
            )
        word = found[2].lower()
        relation = "!=" if word.startswith("not") else "=" if word in ("in", "==") else word
        terms.append(_checked(Term(found[1].lower() if found[1].lower() in RESERVED else found[1], relation, values)))
        at = found.end()
    return terms


def _checked(term: Term) -> Term:
    if term.key in VERSIONS and not all(re.fullmatch(r"[rR]?\d{1,9}(\.\d{1,9})*(\.[x*])?", v) for v in term.values):
        raise JetfleetError(f"{term.key} is compared with something that is no version.", "Write it as 6 or 5.1.2.")
    if term.relation in ORDERINGS and term.key not in VERSIONS:
        raise JetfleetError(f"{term.key} has no order; only {', '.join(VERSIONS)} do.", "Use =, != or in (...).")
    return term


def matches(terms: Iterable[Term], facts: Facts) -> bool:
    return all(term.holds(facts) for term in terms)


def is_selectable(key: str, value: str) -> bool:
    """Say whether the selector KEY=VALUE matches a device with that label."""
    with suppress(JetfleetError):
        return matches(parse(f"{key}={value}"), {key: value})
    return False


def joined(selectors: Sequence[str]) -> str:
    """Join selectors into one. An empty one is refused, as it is more likely an unset variable than the whole fleet."""
    if not all(selector.strip(" ,") for selector in selectors):
        raise JetfleetError("A selector is empty.", "Leave --select out for every device.")
    return ",".join(selector.strip(" ,") for selector in selectors)


def matching_ids(selectors: Sequence[str], devices: Mapping[str, Facts], allow_empty: bool = False) -> list[str]:
    """Return the devices that match. No match, or a label that no device has, is refused as a likely typing mistake."""
    terms = parse(text := joined(selectors))
    if allow_empty:
        return [device for device, facts in devices.items() if matches(terms, facts)]
    if not devices:
        raise JetfleetError("No device is enrolled.", "Run `jetfleet token create`, then `jetfleet-agent enroll`.")
    in_use: dict[str, set[str]] = {}
    for key, value in (pair for facts in devices.values() for pair in facts.items()):
        in_use.setdefault(key, set()).add(value)
    chosen = [device for device, facts in devices.items() if matches(terms, facts)]
    unknown = [term.key for term in terms if term.key not in in_use]
    if unknown or not chosen:
        asked = {term.key for term in terms}
        shown = sorted(
            (key for key in in_use if key not in RESERVED or key in asked), key=lambda k: (k not in asked, k)
        )
        known = "; ".join(some([f"{key}={value}" for value in sorted(in_use[key])], 8) for key in shown[:12])
        raise JetfleetError(
            f"No device matches {text[:200]}." if not chosen else f"No device has a label {unknown[0]}.",
            f"In use: {known or 'no labels'}.",
        )
    return chosen


def _numbers(version: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d{1,9}", version)]
