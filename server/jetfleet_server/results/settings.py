"""Store the settings that apply by selector, and pass each change on to the devices that it concerns."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from sqlmodel import Session, col, select

from jetfleet_protocol.capabilities import THRESHOLDS
from jetfleet_protocol.captures import CAPTURE
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import MAX_JOBS
from jetfleet_protocol.messages import Desired
from jetfleet_protocol.wording import some
from jetfleet_server.devices import history
from jetfleet_server.devices.rules.history import SETTING
from jetfleet_server.devices.rules.selectors import Facts, joined, matches, parse
from jetfleet_server.devices.storage import all_facts, devices_named, facts
from jetfleet_server.results.rules.settings import (
    THRESHOLD,
    Choice,
    Key,
    Rule,
    RuleIndex,
    described,
    in_document,
    may_overlap,
    surplus_jobs,
)
from jetfleet_server.schemas.settings import SettingView
from jetfleet_server.store.tables.devices import Device
from jetfleet_server.store.tables.results import Setting

MAX_SETTINGS = 2000  # all are read whenever documents are made


class StoredSettings:
    """All settings, for the length of one transaction."""

    def __init__(self, session: Session) -> None:
        self._session, self._changed = session, list[Rule]()
        self.rows = {row.id: row for row in session.exec(select(Setting).order_by(col(Setting.id)))}
        self.rules = {row.id: _rule(row) for row in self.rows.values()}
        self._index: RuleIndex | None = None

    def on(self, device: Device) -> dict[Key, Choice]:
        self._index = self._index or RuleIndex(self.rules.values())
        return self._index.in_force(facts(device))

    def put(self, key: Key, spec: str | None, selectors: Sequence[str], who: str, **more: Any) -> Setting:
        """Add a setting, in place of any with the same selector."""
        self.drop(rule for rule in self.with_selector(selectors) if rule.key == key)
        if len(self.rows) >= MAX_SETTINGS:
            raise JetfleetError(f"There may be at most {MAX_SETTINGS} settings.", "Give one to several sites at once.")
        self._session.add(row := Setting(**key._asdict(), selector=joined(selectors), spec_json=spec, who=who, **more))
        self._session.flush()
        self.rows[row.id], self.rules[row.id], self._index = row, _rule(row), None
        self._changed.append(self.rules[row.id])
        return row

    def turn_off(self, key: Key, selectors: Sequence[str], who: str) -> None:
        """Delete what the selector covers. What reaches further is overruled by a setting that says "off"."""
        terms, own = parse(joined(selectors)), [rule for rule in self.rules.values() if rule.key == key]
        self.drop(rule for rule in own if not terms or (set(terms) <= set(rule.terms) and not rule.adopted))
        left = (rule for rule in own if rule.id in self.rules)
        if any(rule.adopted or (rule.spec and may_overlap(terms, rule.terms)) for rule in left):
            self.put(key, None, selectors, who)
        elif not any(rule.spec or rule.adopted for rule in own if rule.id in self.rules):
            self.drop(rule for rule in own if rule.id in self.rules)

    def with_selector(self, selectors: Sequence[str]) -> list[Rule]:
        terms = set(parse(joined(selectors)))
        # What a restore has adopted for several devices stands under the first one's id, and stays for the others.
        return [r for r in self.rules.values() if set(r.terms) == terms and not (terms and any(r.adopted.values()))]

    def drop(self, rules: Iterable[Rule]) -> None:
        for rule in list(rules):
            self._index = None
            self._session.delete(self.rows.pop(rule.id))
            self._changed.append(self.rules.pop(rule.id))

    def pass_on(self, who: str) -> list[str]:
        """Return the devices on which the changes so far have an effect. Only they are sent a document."""
        changed, self._changed = self._changed, []
        near = [name for name, known in all_facts(self._session).items() if any(_reaches(r, known) for r in changed)]
        return [device.id for device in devices_named(self._session, near) if self.refresh(device, who)]

    def refresh(self, device: Device, who: str = "") -> bool:
        """Note what is in force on a device. If that has changed, give it a new document and return True."""
        chosen = self.on(device)
        now, before = {key.title: described(key.kind, choice.spec) for key, choice in chosen.items()}, device.settings
        authors = {key.title: self.rows[choice.rule].who for key, choice in chosen.items()}
        specs = {key.title: choice.spec for key, choice in chosen.items()}
        if specs == before:
            return False
        for title in sorted({*specs, *(before or {})}):
            if specs.get(title) != (before or {}).get(title):
                author = who if before is not None and who else authors.get(title, "")
                history.record(self._session, device.id, SETTING, title, now.get(title, ""), who=author)
        device.settings, device.generation = specs, device.generation + 1
        return True

    def holders(self, kinds: Sequence[str]) -> dict[int, list[str]]:
        """List the devices on which each setting of these kinds is in force."""
        found, rules = defaultdict(list), [rule for rule in self.rules.values() if rule.key.kind in kinds]
        index = RuleIndex(rules)
        for name, known in all_facts(self._session).items() if rules else ():
            for choice in index.in_force(known).values():
                found[choice.rule].append(name)
        return found

    def view(self, number: int, **more: object) -> SettingView:
        row, key = self.rows[number], self.rules[number].key
        values = row.model_dump(include={"kind", "name", "label", "who", "created_at"})
        selector = f"id in ({some(sorted(row.adopted))})" if any(row.adopted.values()) else row.selector
        value = described(row.kind, row.spec_json)
        return SettingView.model_validate(values | {"title": key.title, "value": value, "select": selector} | more)

    def views_on(self, device: Device) -> list[SettingView]:
        problems = {
            THRESHOLD: "its agent is too old to obey it" * bool(device.lacks({THRESHOLDS})),
            CAPTURE: "its agent.toml does not have capture = true" * bool(device.lacks({CAPTURE})),
        }
        chosen = self.on(device)
        faults = {key: problems.get(key.kind, "") for key in chosen}
        faults |= dict.fromkeys(surplus_jobs(chosen), f"it has {MAX_JOBS} older jobs, which is the most")
        return [
            self.view(choice.rule, value=described(key.kind, choice.spec), problem=faults[key])
            for key, choice in chosen.items()
        ]

    def differing(self, device: Device, document: Desired) -> dict[Key, str | None]:
        """Return the document's settings wherever they differ from those that the server would give the device."""
        ours, theirs = {key: choice.spec for key, choice in self.on(device).items()}, in_document(document)
        return {key: theirs.get(key) for key in sorted({*ours, *theirs}) if ours.get(key) != theirs.get(key)}

    def adopt(self, documents: Iterable[tuple[Device, Desired]], who: str) -> None:
        """Let devices keep the settings that they have, until a later one selects them."""
        alike = defaultdict(list)
        for device, document in documents:
            for key, spec in self.differing(device, document).items():
                alike[key, spec].append(device.id)
        for (key, spec), names in alike.items():
            self.put(key, spec, [f"id={names[0]}"], who, adopted=dict.fromkeys(names, spec))


def _rule(row: Setting) -> Rule:
    return Rule(row.id, Key(row.kind, row.name, row.label), parse(row.selector), row.spec_json, row.adopted)


def _reaches(rule: Rule, known: Facts) -> bool:
    return known["id"] in rule.adopted or matches(rule.terms, known)
