"""Choosing devices by their labels."""

from collections.abc import Iterable, Mapping

from jetfleet_protocol.errors import JetfleetError

Facts = Mapping[str, str]


def parse_pair(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals and value):
        raise JetfleetError(f"{text[:80]!r} is not a label.", "Write it as key=value, as in site=berlin.")
    return key, value


def select(selectors: Iterable[str], devices: Mapping[str, Facts]) -> list[str]:
    """The devices that meet every term. None at all is an error, since it is nearly always a typing slip."""
    text = ",".join(selectors)
    terms = [parse_pair(term) for term in text.split(",")] if text else []
    chosen = [device for device, facts in devices.items() if all(facts.get(key) == value for key, value in terms)]
    if not devices:
        raise JetfleetError("No device is enrolled.", "Run `jetfleet token create`, then `jetfleet-agent enroll`.")
    if not chosen:
        known = sorted({f"{key}={value}" for facts in devices.values() for key, value in facts.items() if key != "id"})
        raise JetfleetError(f"No device matches {text}.", f"The labels in use are: {', '.join(known[:40]) or 'none'}.")
    return chosen
