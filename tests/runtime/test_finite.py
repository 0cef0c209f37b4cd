import numpy as np
import pytest

from jetfleet_client.wire import from_array
from jetfleet_runtime import casts, finite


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
