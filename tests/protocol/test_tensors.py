"""Files of arrays are judged by their headers."""

import io
import tracemalloc
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from jetfleet_agent.answers.local_inference import LocalInference
from jetfleet_protocol import tensors
from jetfleet_protocol.errors import JetfleetError
from tests.support import models
from tests.support.intake import Pushed


def test_headers_give_names_types_and_shapes():
    arrays = {"a": np.ones((2, 3), "f"), "b/c": np.asfortranarray(np.ones((4, 1, 2), ">i8")), "d": np.array(True)}
    headers = tensors.peek(io.BytesIO(tensors.pack(arrays)), "It")
    assert {n: (a.dtype, a.shape) for n, a in headers.items()} == {n: (a.dtype, a.shape) for n, a in arrays.items()}


def test_an_array_that_is_cut_short_or_one_of_too_many_is_refused():
    np.save(whole := io.BytesIO(), np.ones(100))
    with pytest.raises(JetfleetError, match="ends before its array does"):
        tensors.peek(io.BytesIO(whole.getvalue()[:-1]), "It")
    with zipfile.ZipFile(many := io.BytesIO(), "w") as archive:
        for number in range(tensors.MAX_ARRAYS + 1):
            archive.writestr(f"{number}.npy", b"")
    with pytest.raises(JetfleetError, match="over 1024 arrays"):
        tensors.unpack(many, "It")


def test_a_small_file_of_very_many_samples_is_refused_without_being_unpacked(tmp_path):
    model, many = models.scaler(tmp_path), tmp_path / "many.npz"
    slots = SimpleNamespace(current={"m": SimpleNamespace(manifest=Pushed(model).manifest)})
    many.write_bytes(tensors.pack({"x": np.zeros((2_000_000, 4), "f")}))
    tracemalloc.start()
    try:
        with pytest.raises(JetfleetError, match="over 512 samples"):
            Pushed(model, samples=many)
        with pytest.raises(JetfleetError, match="takes at most"):
            LocalInference(tmp_path, slots, None).ask("m", many.read_bytes())
        assert tracemalloc.get_traced_memory()[1] < 2_000_000 * 16 / 2
    finally:
        tracemalloc.stop()
