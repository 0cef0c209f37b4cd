"""What an operator decides about a rollout."""

import math
import re
from fractions import Fraction
from typing import Annotated

from pydantic import Field, StringConstraints, field_validator, model_validator

from jetfleet_protocol.gates import Gates
from jetfleet_protocol.names import Name
from jetfleet_protocol.quality import Shadowing
from jetfleet_protocol.textfiles import Settings
from jetfleet_protocol.window import Window

MAX_WAVES = 50
USUAL_DOWNLOADS = 50
USUAL_SOAK_S = 600
MOST_WITHOUT_CANARY = 5
CANARY_SOAK_S = 60
USUAL_SLOWDOWN = 2.0
USUAL_ERROR_RATE = 0.01
YEAR_S = 366 * 86400
_AMOUNT = re.compile(r"(\d{1,9})|(\d{1,3}(?:\.\d{1,4})?)\s*%")


class Quality(Settings):
    """How much worse than the version before it a version may answer. Shares are from 0 to 1."""

    max_accuracy_drop: float = Field(default=0.01, ge=0, le=1)
    shadow_s: float = Field(default=0, ge=0, le=YEAR_S)
    min_agreement: float = Field(default=0.9, ge=0, le=1)
    min_frames: int = Field(default=50, ge=1)

    @property
    def shadowing(self) -> Shadowing:
        return Shadowing(seconds=self.shadow_s, min_agreement=self.min_agreement, min_frames=self.min_frames)


class Policy(Settings):
    waves: tuple[str, ...] = Field(default=(), max_length=MAX_WAVES)  # running totals, as counts or percentages
    soak_s: float | None = Field(default=None, ge=0, le=YEAR_S)
    # The least soak in the first wave. Answers show it beside the policy, in which a client accepts no unknown field.
    canary_soak_s: float = Field(default=0, ge=0, le=YEAR_S, exclude=True)
    quality: Quality = Field(default=Quality(), exclude=True)  # likewise
    waves_by: Name | None = Field(default=None, exclude=True)  # a label, with a wave for each value; likewise
    wave_order: tuple[Annotated[str, StringConstraints(max_length=128)], ...] = Field(
        default=(), max_length=1000, exclude=True
    )
    max_failures: str = "0"
    max_error_rate: float | None = Field(default=None, ge=0, le=1)
    max_slowdown: float | None = Field(default=None, ge=1)
    min_requests: int = Field(default=0, ge=0)
    approve: bool = False
    stage: bool = False
    window: str | None = Field(default=None, max_length=200)
    max_downloads: int | None = Field(default=None, ge=1)
    max_builds: int | None = Field(default=None, ge=1)
    deadline_s: float = Field(default=6 * 3600, gt=0, le=YEAR_S)
    offline_grace_s: float = Field(default=120, ge=0, le=YEAR_S)

    @field_validator("waves")
    @classmethod
    def _rising(cls, waves: tuple[str, ...]) -> tuple[str, ...]:
        waves = tuple(_amount(wave) for wave in waves if wave.strip())
        for in_percent in (False, True):
            sizes = [0.0, *(float(wave.rstrip("%")) for wave in waves if wave.endswith("%") == in_percent)]
            if sizes != sorted(set(sizes)):
                raise ValueError("each is the total so far, so they must rise from above 0, as in 1,10%,50%,100%")
        return waves

    @field_validator("max_failures")
    @classmethod
    def _count_or_share(cls, text: str) -> str:
        return _amount(text)

    @field_validator("window")
    @classmethod
    def _window(cls, text: str | None) -> str | None:
        return text if text is None else str(Window.from_text(text))

    @model_validator(mode="after")
    def _one_kind_of_waves(self) -> "Policy":
        if self.waves and self.waves_by:
            raise ValueError("give either --waves or --waves-by")
        if self.wave_order and not self.waves_by:
            raise ValueError("--wave-order goes with --waves-by")
        return self

    def in_full(self) -> dict[str, object]:
        """Give every field that was set, for a request."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    @property
    def zone(self) -> str | None:
        return Window.from_text(self.window).zone if self.window else None

    def for_fleet(self, devices: int) -> "Policy":
        """Unless waves are given, a large fleet starts with a canary, and only the canary soaks by default."""
        if self.waves or self.waves_by or devices <= MOST_WITHOUT_CANARY:
            return self
        soaks = {"soak_s": 0, "canary_soak_s": CANARY_SOAK_S} if self.soak_s is None else {}
        return self.model_copy(update={"waves": ("1", "100%"), **soaks})

    @property
    def in_waves(self) -> bool:
        return bool(self.waves_by) or self.waves not in ((), ("100%",))

    @property
    def soak(self) -> float:
        return self.soak_s if self.soak_s is not None else USUAL_SOAK_S if self.in_waves else 0

    def soak_in(self, wave: int) -> float:
        return self.soak if wave else max(self.soak, self.canary_soak_s)

    def has_trial(self, wave: int) -> bool:
        return self.soak_in(wave) > 0 or self.min_requests > 0

    @property
    def gates(self) -> Gates:
        return Gates(
            max_error_rate=USUAL_ERROR_RATE if self.max_error_rate is None else self.max_error_rate,
            max_slowdown=self.max_slowdown or USUAL_SLOWDOWN,
        )

    @property
    def builds_ahead(self) -> bool:
        return self.stage or self.window is not None

    def downloads_allowed(self, devices: int) -> int:
        """Return how many may download at once. By default it is a share, so that a large fleet takes no more turns."""
        return self.max_downloads or max(USUAL_DOWNLOADS, devices // 10)

    def failures_allowed(self, devices: int) -> int:
        return math.floor(share_of(self.max_failures, devices))


def share_of(amount: str, devices: int) -> Fraction:
    return Fraction(amount[:-1]) * devices / 100 if amount.endswith("%") else Fraction(amount)


def _amount(text: str) -> str:
    found = _AMOUNT.fullmatch(text.strip())
    if not found or float(found[2] or 0) > 100:
        raise ValueError(f"{text[:40]!r} is neither a number of devices nor a percentage up to 100%")
    return found[1] or f"{found[2]}%"
