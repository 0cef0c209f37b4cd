"""Simulated weeks of one camera's summaries, with nights, closed days and weather, put through the rules on drift."""

from typing import NamedTuple

import numpy as np

from jetfleet_server.health.rules.kinds import KINDS
from jetfleet_server.results.rules import drift
from jetfleet_server.results.rules.drift import DAY_S, HOUR_S
from jetfleet_server.schemas.vitals import Summary

STEP_S = 300
START = 1_767_571_200  # a Monday's midnight
CLASSES = ("person", "car", "bicycle", "trolley")
SITES = ("shop", "street", "factory")
FAULTS = ("scores fall by 0.15", "finds a fifth as much", "two classes swap", "black", "frozen")


class Moment(NamedTuple):
    rate: float  # objects in a frame
    score: float
    mix: np.ndarray
    dark: bool = False


def usual(site, hour, weekday, day):
    """A shop is dark when it is closed, and all Sunday. A street has rush hours, and a dusk that moves by the day."""
    if site == "shop":
        is_open = weekday < 6 and 8 <= hour < 20
        busy = (1 + np.sin((hour - 8) / 12 * np.pi)) * (1.6 if weekday == 5 else 1)
        return Moment(busy * is_open, 0.78, np.array([0.75, 0, 0, 0.25]), not is_open)
    if site == "street":
        light = 1 / (1 + np.exp(2 * (abs(hour - 12.5) - 5 - day / 30)))
        rush = sum(np.exp(-((hour - peak) ** 2) / 2) for peak in (8, 17)) * (weekday < 5)
        return Moment(
            0.3 + 2 * light + 3 * rush,
            0.58 + 0.2 * light,
            np.array([0.1, 0.85, 0.05, 0]) + light * np.array([0.2, -0.3, 0.1, 0]),
        )
    return Moment(3 if weekday < 5 and 6 <= hour < 22 else 0.02, 0.9, np.array([0.6, 0.1, 0, 0.3]))


def alerts(site, seed, days, fault=None, from_day=0.0):
    """Yields the day on which each alert fires, and its kind."""
    random, scene, hours, since, firing = np.random.default_rng(seed), None, [], {}, set()
    zone, weather = random.integers(24), random.normal(size=(days + 2, 3))
    for at in range(START, START + days * DAY_S, STEP_S):
        day, second = divmod(at - START + zone * HOUR_S, DAY_S)
        now, (busier, clearer, other) = usual(site, second / HOUR_S, day % 7, day), weather[day]
        broken = fault if at >= START + from_day * DAY_S else None
        rate = now.rate * np.exp(0.25 * busier) * random.gamma(4, 1 / 4) / (5 if broken == FAULTS[1] else 1)
        mix = now.mix * np.exp(0.2 * other * np.array([1, -1, 1, -1]))
        black, frozen = (now.dark and broken != "frozen") or broken == "black", broken == "frozen"
        counts = random.poisson(STEP_S * rate * (not black) * mix / mix.sum())[
            [1, 0, 2, 3] if broken == FAULTS[2] else ...
        ]
        score = now.score + 0.015 * clearer + random.normal(0, 0.02) - 0.15 * (broken == FAULTS[0])
        seen = {"decoded": STEP_S, "pictures": STEP_S, "black": STEP_S * black, "frozen": STEP_S * frozen}
        summary = Summary(
            model="m", version=1, classes=dict(zip(CLASSES, counts.tolist(), strict=True)), mean_score=score, **seen
        )
        if scene is None or drift.hour_is_over(scene, summary, at):
            scene, hours = drift.next_hour(scene, hours, summary, at)
        scene = drift.counted(scene, summary, at)
        found = [f"camera_{scene.camera}"] if scene.camera else ["drift"] if scene.drift else []
        since = {kind: since.get(kind, at) for kind in found}
        due = {kind for kind in found if at - since[kind] >= KINDS[kind].after_s}
        yield from (((at - START) / DAY_S, kind) for kind in due - firing)
        firing = due
