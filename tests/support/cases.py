"""Models with requests to put to them, for comparing a backend with ONNX Runtime."""

from typing import NamedTuple

import numpy as np

from jetfleet_client import Client
from tests.support import models
from tests.support.interpreters import ranges
from tests.support.models import normal


class Case(NamedTuple):
    make: object
    requests: list
    profiles: tuple = ()
    job: dict = {}  # noqa: RUF012
    tolerance: float = 2e-3


BOXES = np.float32([[[0, 0, 1, 1], [0, 0.1, 1, 1.1], [0, 5, 1, 6], [0, 9, 1, 10]]])
IMAGE = (3, 32, 32)
CASES = {
    "batch_1_of_16": Case(
        lambda folder: models.convolutions(folder, ("batch", *IMAGE)),
        [{"x": normal(batch, *IMAGE)} for batch in (1, 16, 3, 1)],
        (ranges("x", (1, *IMAGE), (8, *IMAGE), (16, *IMAGE)),),
        {"precision": "fp16"},
        0.01,
    ),
    "height_and_width": Case(
        lambda folder: models.convolutions(folder, (1, 3, "height", "width")),
        [{"x": normal(1, 3, *size)} for size in ((8, 8), (48, 20), (17, 64))],
        (ranges("x", (1, 3, 8, 8), (1, *IMAGE), (1, 3, 48, 64)),),
    ),
    "two_profiles": Case(
        models.scaler,
        [{"x": normal(batch, 4)} for batch in (1, 40, 2, 64)],
        (ranges("x", (1, 4), (1, 4), (2, 4)), ranges("x", (32, 4), (32, 4), (64, 4))),
    ),
    "lstm": Case(
        models.lstm,
        [{"x": normal(steps, 1, 8)} for steps in (5, 1, 12)],
        (ranges("x", (1, 1, 8), (5, 1, 8), (12, 1, 8)),),
    ),
    "conv_lstm": Case(
        models.conv_lstm,
        [{"frames": normal(batch, 3, 2, 12, 12)} for batch in (1, 2)],
        (ranges("frames", *[(batch, 3, 2, 12, 12) for batch in (1, 1, 2)]),),
    ),
    "int64": Case(
        models.embedding, [models.embedding_inputs(n) for n in (7, 1, 32)], (ranges("ids", (1, 1), (1, 8), (1, 32)),)
    ),
    "mixed_types": Case(
        models.mixed_types,
        [{"pixels": np.arange(0, 240, 5, np.uint8).reshape(1, 4, 4, 3), "wide": np.array([0.5, -3])}],
    ),
    "non_zero": Case(models.non_zero, [{"x": np.float32(np.arange(8) < count)} for count in (0, 3, 8, 0)]),
    "sized_inside": Case(models.sized_inside, [{"x": np.float32(np.arange(8) < count)} for count in (3, 8, 5, 2)]),
    "suppression": Case(
        models.suppression,
        [{"boxes": BOXES, "scores": np.float32([[scores]])} for scores in ([0.9, 0.8, 0.7, 0.1], [0.1] * 4)],
    ),
    "int8_by_qdq": Case(
        models.quantised,
        [{"x": normal(1, 32, 16, 16)}],
        job={"precision": "int8", "graph_precision": "int8"},
        tolerance=0.01,
    ),
    "int8_by_calibration": Case(
        lambda folder: models.convolutions(folder, ("batch", *IMAGE)),
        [{"x": normal(1, *IMAGE, seed=seed)} for seed in range(8)],
        (ranges("x", (1, *IMAGE), (1, *IMAGE), (4, *IMAGE)),),
        {"precision": "int8"},
        0.15,
    ),
}


def check_case(commands, name):
    """Build, run in a second process, and hold every output to ONNX Runtime's. Returns the build and the error."""
    case = CASES[name]
    model = case.make(commands.folder)
    expected = [models.reference(model, request) for request in case.requests]
    built = commands.build(model, profiles=case.profiles, samples=commands.frames(case.requests), **case.job)
    types = {output: array.dtype.name for output, array in expected[0].items()}
    worst = 0.0
    for wanted, answer in zip(expected, commands.run(types, case.requests, profiles=case.profiles), strict=True):
        for output, array in wanted.items():
            assert (answer[output].dtype, answer[output].shape) == (array.dtype, array.shape)
            error = models.relative_error(answer[output], array.astype(np.float64))
            assert error <= (case.tolerance if array.dtype.kind == "f" else 0), output
            worst = max(worst, error)
    return built, worst


def check_served(served, folder, name):
    """Each request often enough for a CUDA graph, from two clients in turn, with new values last. Returns the error."""
    case, worst = CASES[name], 0.0
    model = case.make(folder)
    served.switch(name, served.build(model, profiles=case.profiles, **case.job), case.requests[0])
    with Client(served.folder) as other:
        for request in case.requests:
            reversed_request = {given: np.flip(array) for given, array in request.items()}
            for client, inputs, times in ((served.client, request, 20), (other, reversed_request, 1)):
                answer = [client.infer(name, inputs) for _ in range(times)][-1]
                for output, array in models.reference(model, inputs).items():
                    assert (answer[output].dtype, answer[output].shape) == (array.dtype, array.shape)
                    worst = max(worst, models.relative_error(answer[output], array.astype(np.float64)))
    return worst
