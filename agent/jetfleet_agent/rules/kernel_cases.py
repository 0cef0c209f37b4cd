"""Made-up frames and outputs for the GPU's kernels, and whether their answers are NumPy's."""

from collections.abc import Iterator
from itertools import cycle, product
from typing import Any, NamedTuple

import numpy as np

from jetfleet_client.vision.geometry import COLORS, frame_shape
from jetfleet_client.vision.preprocessing import normalise, to_pixels
from jetfleet_client.vision.settings import Array, Arrays, Preprocessing, Table
from jetfleet_client.vision.tables import candidates, from_kernel

MOST_ROUNDED_OTHERWISE = 0.1  # of the pixels, by one level


class Case(NamedTuple):
    frame: Array
    color: str
    preprocessing: Preprocessing
    batch: int
    dtype: str
    output: Array
    table: Table
    threshold: float

    def header(self) -> dict[str, Any]:
        plain = {name: value for name, value in self._asdict().items() if not isinstance(value, np.ndarray)}
        return plain | {"preprocessing": self.preprocessing._asdict()}


def usual_cases() -> Iterator[Case]:
    """Yield each colour order with each filter, shrinking and growing. The other settings change from case to case."""
    random = np.random.default_rng(0)
    resizes, colors = (
        cycle(("letterbox", "stretch", "crop", "letterbox-corner", "letterbox")),
        cycle(("rgb", "bgr", "grey")),
    )
    types, layouts = cycle(("float32", "float16", "uint8", "float32", "float16")), cycle(("nchw",) * 4 + ("nhwc",) * 3)
    for number, (color, filter, size) in enumerate(product(COLORS, ("opencv", "pillow"), ((334, 190), (22, 30)))):
        dtype, settings = next(types), Preprocessing(72, 56, next(resizes), filter, 114, next(layouts), next(colors))
        if dtype != "uint8":
            channels = 1 if settings.color == "grey" else 3
            settings = settings._replace(
                scale=1 / 255, mean=(0.5, 0.4, 0.3)[:channels], std=(0.2, 0.25, 0.3)[:channels]
            )
        table = Table("output", bool(number % 2), 5, 9, objectness=number % 3 == 0)
        output = random.random((1, 11, 700) if table.transposed else (1, 700, 11)).astype("f2" if number % 5 else "f4")
        if number % 7 == 6:
            output[0, 3, 3] = np.inf if number % 2 else np.nan
        frame = random.integers(0, 256, frame_shape(size, color), np.uint8)
        yield Case(
            frame, color, settings, 1 + (number % 7 == 0), dtype, output, table, (0.8, 0.001, 1, 0.5)[number // 2 % 4]
        )


def difference(case: Case, answer: Arrays) -> str | None:
    """Say how the kernels' answer differs from NumPy's, if it does by more than rounding."""
    return _frame_difference(case, answer["input"]) or _candidate_difference(case, answer["candidates"])


def _frame_difference(case: Case, made: Array) -> str | None:
    settings, pixels = case.preprocessing, to_pixels(case.frame, case.color, case.preprocessing)
    beside = (np.clip(pixels.astype(int) + step, 0, 255).astype(np.uint8) for step in (0, -1, 1))
    same, darker, lighter = (np.isclose(made, normalise(p, settings, case.dtype), 1e-5, 1e-6) for p in beside)
    wrong = ~(same | darker | lighter)
    if wrong.any() or (~same).sum() > max(100, MOST_ROUNDED_OTHERWISE * same.size):
        count = (wrong if wrong.any() else ~same).sum()
        return f"{count} of {same.size} values differ for a {case.color} frame with the {settings.filter} filter."
    return None


def _candidate_difference(case: Case, written: Array) -> str | None:
    finite = bool(np.isfinite(case.output[0]).all())
    if finite == bool(np.isnan(written[0, 1])):
        return f"An output that is {'' if finite else 'not '}finite is taken for one that is{' not' * finite}."
    if not finite:  # such an answer is never decoded
        return None
    wanted, got = candidates(case.output[0], case.table, case.threshold), from_kernel(written, case.table)
    if not (np.array_equal(wanted.numbers, got.numbers) and np.array_equal(wanted.values, got.values)):
        return f"The {len(got.numbers)} candidates differ from NumPy's {len(wanted.numbers)}."
    return None
