"""What is not ONNX is named for what it is, and weight files are found."""

import pickle

import numpy as np
import onnx
import pytest
from hypothesis import given, strategies

from jetfleet_protocol.errors import JetfleetError
from jetfleet_server.cli.uploads import Uploads
from tests.support import models
from tests.support.wrong_files import WRONG_FILES, matmul_with_weights_in


def refusal(path):
    with pytest.raises(JetfleetError) as caught:
        Uploads().add_model(path)
    assert caught.value.remedy
    return str(caught.value)


@pytest.mark.parametrize("kind", WRONG_FILES)
def test_a_file_is_known_by_its_content(kind, tmp_path):
    content, *phrases = WRONG_FILES[kind]
    (tmp_path / "model.onnx").write_bytes(content)
    message = refusal(tmp_path / "model.onnx")
    assert all(phrase in message for phrase in phrases), message


def test_onnx_is_accepted_under_any_name(tmp_path):
    path = models.scaler(tmp_path).rename(tmp_path / "model.engine")
    assert [file.name for file in Uploads().add_model(path)] == ["model.engine"]


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    (tmp_path / "model.onnx").write_bytes(pickle.dumps(Trap()))
    assert "a Python pickle" in refusal(tmp_path / "model.onnx")
    assert not (tmp_path / "sprung").exists()


def test_a_file_cut_at_any_byte_is_told_so(tmp_path):
    whole = models.scaler(tmp_path).read_bytes()
    for length in range(1, len(whole)):
        (tmp_path / "cut.onnx").write_bytes(whole[:length])
        assert "cut short" in refusal(tmp_path / "cut.onnx"), length


@given(strategies.data())
def test_damage_anywhere_gives_a_message_or_passes(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("damage")
    path = matmul_with_weights_in(folder, "w.bin")
    content = bytearray(path.read_bytes())
    for _ in range(3):
        content[data.draw(strategies.integers(0, len(content) - 1))] = data.draw(strategies.integers(0, 255))
    path.write_bytes(content)
    try:
        outcome = Uploads().add_model(path)[0].name
    except JetfleetError as error:
        outcome = error.remedy
    assert outcome


def test_weight_files_are_found_in_folders_attributes_and_inner_graphs(tmp_path):
    value = onnx.numpy_helper.from_array(np.ones(4, np.float32), "inner")
    output = [onnx.helper.make_tensor_value_info("c", onnx.TensorProto.FLOAT, [4])]
    branch = onnx.helper.make_graph([models.node("Constant", [], ["c"], value=value)], "branch", [], output)
    nodes = [models.node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)]
    (tmp_path / "sub").mkdir()
    external = {"save_as_external_data": True, "location": "./sub/w", "size_threshold": 0, "convert_attribute": True}
    path = models.save(tmp_path, nodes, {"x": ("bool", [])}, {"y": [4]}, **external)
    assert [(file.name, file.size) for file in Uploads().add_model(path)[1:]] == [("sub/w", 32)]


@pytest.mark.parametrize("location", ["../w.bin", "/w.bin", "a/../../w.bin", "..\\w.bin", "C:\\w.bin", ""])
def test_weights_outside_the_folder_are_refused(location, tmp_path):
    assert f"keeps 'w' in {location!r}, which is outside" in refusal(matmul_with_weights_in(tmp_path, location))


def test_missing_and_short_weights_are_named(tmp_path):
    path = matmul_with_weights_in(tmp_path, "w.bin")
    (tmp_path / "w.bin").write_bytes(bytes(10))
    assert "w.bin is cut short: it has 10 bytes, and 'w' ends at 64" in refusal(path)
    (tmp_path / "w.bin").unlink()
    assert "keeps its weights in w.bin, which is missing" in refusal(path)
