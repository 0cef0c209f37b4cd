"""False alarms, and the time until a fault is noticed, on simulated weeks: `python -m benchmarks.drift`."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

from tests.support.weeks import FAULTS, SITES, alerts

CAMERAS, WEEKS = 20, 6


def healthy(site, seed):
    return list(alerts(site, seed, 7 * WEEKS))


def hours_until_noticed(site, fault, seed):
    """The fault starts at any moment of the third week."""
    start = 14 + 7 * np.random.default_rng(seed).random()
    return next(
        (24 * (day - start) for day, _ in alerts(site, seed, int(start) + 5, fault, start) if day >= start), None
    )


def main():
    seeds = range(100, 100 + CAMERAS)  # not those of the tests
    with ProcessPoolExecutor() as pool:
        for site in SITES:
            fired = [day for own in pool.map(partial(healthy, site), seeds) for day, _ in own]
            early = sum(day < 7 for day in fired)
            print(f"{site}, {CAMERAS} cameras: {early} false alarms in the first week, {len(fired) - early} later")
        for fault in FAULTS:
            every = [hours for site in SITES for hours in pool.map(partial(hours_until_noticed, site, fault), seeds)]
            times = [hours for hours in every if hours is not None]
            typical, longest = statistics.median(times), max(times)
            print(f"{fault}: {len(times)} of {len(every)} noticed; median {typical:.1f} h, longest {longest:.1f} h")


if __name__ == "__main__":
    main()
