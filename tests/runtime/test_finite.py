import sys

import numpy as np
import pytest

from jetfleet_client.wire import from_array
from jetfleet_runtime import casts, finite
from tests.support import models
from tests.support.serving import Served


@pytest.mark.parametrize("with_numpy", [True, False])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_is_always_found_and_infinity_where_the_reference_has_none(dtype, with_numpy, monkeypatch):
    monkeypatch.setattr(casts, "HAS_NUMPY", with_numpy)

    def bad(value, infinite):
        outputs = {"n": from_array(np.int64([1])), "y": from_array(np.array([[0, value]], dtype))}
        return finite.FiniteCheck().bad_output(outputs, infinite)

    assert [bad(value, []) for value in (np.finfo(dtype).max, np.inf, -np.inf, np.nan)] == [None, "y", "y", "y"]
    for infinite in (["y"], None):
        assert (bad(-np.inf, infinite), bad(np.nan, infinite)) == (None, "y")


def test_large_answers_are_sampled_until_one_is_bad(monkeypatch):
    good, bad = ({"y": from_array(np.full(1 << 18, value, np.float32))} for value in (1, np.nan))
    check, now = finite.FiniteCheck(), 100.0
    monkeypatch.setattr(finite.time, "monotonic", lambda: now)
    assert [check.bad_output(answer, []) for answer in (good, bad)] == [None, None]
    now += 0.1
    assert [check.bad_output(answer, []) for answer in (bad, good, bad)] == ["y", None, "y"]


def test_nan_from_an_application_is_not_blamed_on_the_model_when_it_refills_its_buffer_at_once(tmp_path):
    with Served(tmp_path / "state", sys.executable, "onnxruntime") as served:
        served.switch("m", served.build(models.scaler(tmp_path)), models.X)
        with served.client.session("m", {"x": (1, 4)}) as session:
            for _ in range(300):
                session.inputs["x"][...] = np.nan
                session.run()
                session.inputs["x"][...] = 1
                served.client.models()  # the buffer stays finite until the answer has been counted
        record = served.client.models()["m"]
    assert record["errors"] == 300
    assert record["bad_inputs"] >= 299  # the first is looked at only after it was sent
