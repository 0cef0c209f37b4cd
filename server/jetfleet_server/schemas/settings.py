"""Requests and answers about the settings that apply to devices by selector."""

import re
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated

from pydantic import Field, StringConstraints, model_validator

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.jobs import Score
from jetfleet_protocol.textfiles import Settings
from jetfleet_server.schemas.common import Selectors

MAX_CLASSES = 200
Label = Annotated[str, StringConstraints(min_length=1, max_length=200)]


class Selection(Settings):
    select: Selectors = ()
    allow_empty: bool = False  # prepare it for devices that do not exist yet


class ThresholdRequest(Selection):
    threshold: Score | None = None
    by_class: dict[Label, Score] = Field(default_factory=dict, max_length=MAX_CLASSES)
    clear: bool = False  # take back those that are named, or with none named, all that this selector has

    @model_validator(mode="after")
    def _says_something(self) -> "ThresholdRequest":
        if self.threshold is None and not (self.by_class or self.clear):
            raise ValueError("give --threshold or --clear")
        return self


class SettingView(Value):
    kind: str  # threshold, job, reporting or capture
    name: str
    label: str
    title: str
    value: str
    select: str
    who: str
    created_at: datetime
    devices: int = 0  # on which it is in force
    problem: str = ""  # why a device does not obey it

    @property
    def origin(self) -> str:
        return f"for {self.select or 'all devices'}" + f", by {self.who}" * bool(self.who)


class ThresholdOutcome(Value):
    changed: list[str]  # the devices on which something else is now in force
    overridden: list[str]  # other selectors, whose settings lose to this one on some of them
    settings: list[SettingView]  # all of the model's thresholds


def parse_thresholds(texts: Iterable[str]) -> dict[str, object]:
    """Read [LABEL=]SCORE, and return the fields of a request."""
    scores: dict[str, float] = {}
    for text in texts:
        label, equals, number = (part.strip() for part in text.rpartition("="))
        if not re.fullmatch(r"0*(1(\.0*)?|0?\.\d+|0)", number) or (equals and not label):
            raise JetfleetError(
                f"{text[:80]!r} is not a threshold.", "Write a score from 0 to 1, as 0.6 or person=0.6."
            )
        if scores.setdefault(label, float(number)) != float(number):
            raise JetfleetError(f"The threshold of {label or 'all classes'} is given twice.", "Give it once.")
    return {"threshold": scores.pop("", None), "by_class": scores}
