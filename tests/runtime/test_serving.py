"""The serving process and the client, under the system Pythons of JetPack 4, 5 and 7."""

import json
import socket
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from jetfleet_agent.config import Config
from jetfleet_agent.runtime.launcher import Launcher, Runtime
from jetfleet_agent.state.cache import plan_digest
from jetfleet_client import Client, InferenceError, Unavailable, wire
from jetfleet_client.connection import Connection
from jetfleet_client.locations import inference_socket, short_address
from jetfleet_runtime import casts
from jetfleet_runtime.backend import BuildJob
from jetfleet_runtime.probe import l4t_release
from jetfleet_runtime.trt.precision import choose_precision
from jetfleet_runtime.trt.release import decode_version
from tests.support import models
from tests.support.interpreters import Commands
from tests.support.needs import ROOT, other_python

APPLICATION = """
import os, sys, threading
sys.path.insert(0, sys.argv[1])
import numpy as np
from jetfleet_client import BadInput, Client

client, right = Client(reconnect_for=60), []
def ask(value):
    result = client.infer("m", {"x": np.full((4, 2), value, ">f4").T})
    right.append(result["y"].tolist() == [[2 * value] * 4] * 2 and result.version == 7)
ask(1)
child = os.fork()
threads = [threading.Thread(target=ask, args=(value + child,)) for value in range(8)]
[thread.start() for thread in threads]
[thread.join() for thread in threads]
if not child:
    os._exit(right != [True] * 9)
try:
    client.infer("m", {"x": np.zeros((1, 4))})
except BadInput as error:
    print(right == [True] * 9, os.wait()[1], error)
"""


@pytest.mark.parametrize("version", ["3.6", "3.8", "3.12"])
def test_runtime_and_client_under_a_real_old_python(version, tmp_path):
    python = other_python(version)
    commands = Commands(tmp_path, python, "onnxruntime")
    facts = commands.call("probe")
    assert facts["python"].startswith(f"{version}.")
    commands.build(models.scaler(tmp_path))
    tensors = {
        side: [{"name": name, "dtype": "float32", "shape": [-1, 4]}]
        for side, name in (("inputs", "x"), ("outputs", "y"))
    }
    entry = {
        "version": 7,
        "build": "b",
        "engine": plan_digest(commands.plan)[0],
        "folder": "plan",
        "interface": tensors,
    }
    (tmp_path / "active.json").write_text(json.dumps({"serving": {"m": entry | {"fingerprint": facts["fingerprint"]}}}))
    (tmp_path / "run").mkdir()
    serve = Launcher(tmp_path, Config()).command(
        Runtime(python=str(python), backend="onnxruntime"), "serve", str(tmp_path)
    )
    with subprocess.Popen(serve) as serving:
        try:
            application = [python, "-c", APPLICATION, ROOT / "agent"]
            printed = subprocess.check_output(application, env={"JETFLEET_STATE_DIR": str(tmp_path)}, text=True)
            assert printed == "True 0 Input 'x' must be float32, not float64.\n"
            with (
                socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as raw,
                short_address(inference_socket(str(tmp_path))) as address,
            ):
                raw.connect(address)
                raw.sendall(b"GET / HT")
                assert b"bad_input" in raw.recv(1000)
            with Connection(inference_socket(str(tmp_path)), 30) as connection:
                with pytest.raises(InferenceError, match="no operation 'suspend'"):
                    connection.call({"op": "suspend", "model": "m"})
                assert connection.call({"op": "models"})[0]["models"]["m"]["state"] == "serving"
        finally:
            serving.terminate()
    assert serving.returncode == 0


def test_with_nothing_serving_the_client_says_where_it_looked(tmp_path):
    with pytest.raises(Unavailable, match=f"Nothing is serving at {tmp_path}") as caught:
        Client(tmp_path, reconnect_for=0).infer("m", models.X)
    assert caught.value.retryable


@given(
    st.sampled_from([("int32", "int64"), ("float32", "float64"), ("float16", "float32"), ("bool", "int32")]).flatmap(
        lambda pair: st.tuples(st.just(pair), arrays.arrays(pair[0], arrays.array_shapes(min_dims=0, min_side=0)))
    )
)
def test_casts_agree_with_and_without_numpy(case):
    (narrow, wide), array = case
    with np.errstate(invalid="ignore"):
        for source, target in ((array, wide), (array.astype(wide), narrow)):
            for convert in (casts.with_numpy, casts.without_numpy):
                converted = wire.to_array(convert(wire.from_array(source), target))
                np.testing.assert_array_equal(converted, source.astype(target), strict=True)


@pytest.mark.parametrize(
    ("wanted", "graph", "fast_fp16", "fast_int8", "half_tensors", "obtained", "flags", "noted"),
    [
        ("fp32", "fp32", True, True, False, "fp32", [], False),
        ("fp32", "fp32", True, True, True, "fp16", ["FP16"], True),
        ("fp16", "fp32", False, False, False, "fp32", [], True),
        ("int8", "fp32", True, False, False, "fp16", ["FP16"], True),
        ("fp16", "int8", True, True, False, "int8", ["FP16", "INT8"], False),
    ],
)
def test_the_precision_reported_is_the_one_obtained(
    wanted, graph, fast_fp16, fast_int8, half_tensors, obtained, flags, noted
):
    choice = choose_precision(BuildJob("", "", wanted, graph), False, fast_fp16, fast_int8, half_tensors)
    assert (choice.obtained, choice.flags, bool(choice.notes), choice.calibrate) == (obtained, flags, noted, False)


def test_both_encodings_of_the_library_version():
    assert [decode_version(number) for number in (8502, 8201, 100300, 101602)] == [
        (8, 5, 2),
        (8, 2, 1),
        (10, 3, 0),
        (10, 16, 2),
    ]


def test_l4t_comes_from_dpkg_when_the_release_file_is_missing(tmp_path):
    for path, text in {
        "sys/firmware/devicetree/base/compatible": "nvidia,p3767-0003\0nvidia,tegra234\0",
        "var/lib/dpkg/status": "Package: a\nVersion: 1\n\nPackage: nvidia-l4t-core\nStatus: ok\nVersion: 39.2.1-2026\n",
    }.items():
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert l4t_release(str(tmp_path)) == "39.2.1"
