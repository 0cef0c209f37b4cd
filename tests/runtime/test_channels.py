"""The client against a real serving process: shared memory, sessions, limits, and clients that misbehave."""

import os
import select
import socket
import subprocess
import sys
import tracemalloc
from array import array
from contextlib import ExitStack

import numpy as np
import pytest

from jetfleet_agent.state.switch_lock import SwitchLock
from jetfleet_client import BadInput, Client, Unavailable, UnknownModel, wire
from jetfleet_client.channel import MAX_PACKET_BYTES, pack
from jetfleet_client.connection import Connection
from jetfleet_client.locations import control_socket, inference_socket, short_address
from jetfleet_runtime.output_samples import OutputSamples
from jetfleet_runtime.serve import MAX_CONNECTIONS
from tests.support import models
from tests.support.cases import CASES, check_served
from tests.support.fleet import wait_for
from tests.support.interpreters import SimulatedJetson, ranges
from tests.support.models import X
from tests.support.needs import ROOT, other_python
from tests.support.serving import Served

pytestmark = pytest.mark.xdist_group("channels")
PROFILES = [ranges("x", (1, 4), (2, 4), (100_000, 4))]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    with Served(folder / "state", SimulatedJetson(folder, "8.6.1").python) as running:
        running.versions = [running.build(models.scaler(folder, factor), factor, PROFILES) for factor in (2, 3)]
        running.switch("m", running.versions[0], X)
        yield running


@pytest.mark.parametrize("case", ["two_profiles", "int64", "non_zero", "mixed_types"])
def test_answers_through_shared_memory_match(case, served, tmp_path):
    assert check_served(served, tmp_path, case) <= CASES[case].tolerance


def test_results_stay_as_they_were_while_the_memory_is_reused_and_grows(served):
    with Client(served.folder) as client:
        inputs = [models.normal(batch, 4, seed=seed) for seed, batch in enumerate((1, 1, 50_000, 1, 3))]
        results = [client.infer("m", {"x": x}) for x in inputs]
    for x, result in zip(inputs, results, strict=True):
        np.testing.assert_array_equal(result["y"], 2 * x)


def test_a_session_is_filled_in_place_follows_a_swap_and_allocates_no_tensors(served):
    served.switch("s", served.versions[0], X)
    with served.client.session("s") as usual, served.client.session("s", {"x": (50_000, 4)}) as session:
        assert usual.inputs["x"].shape == (2, 4)
        session.inputs["x"][...] = 1
        assert session.run()["y"].min() == 2
        tracemalloc.start()
        session.inputs["x"][...] = 2
        result = session.run()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (result["y"].min(), peak < 10_000) == (4, True)
        served.switch("s", served.versions[1], X)
        assert (session.run()["y"].min(), session.run().version) == (6, 3)
    with pytest.raises(UnknownModel):
        served.client.session("other")
    with pytest.raises(BadInput, match="whole shapes"):
        served.client.session("s", {"z": (1, 4)})


def test_requests_during_a_build_are_counted_but_not_timed(served):
    served.switch("timed", served.versions[0], X)
    with Connection(control_socket(str(served.folder)), 30) as control:
        for building, answers in ((True, 25), (False, 50)):
            control.call({"op": "sync", "building": building})
            for _ in range(25):
                served.client.infer("timed", X)
            record = served.client.models()["timed"]
            assert (record["answers"], record["latency_ms"] is None) == (answers, building)


def test_output_samples_of_many_outputs_fit_one_packet_and_count_the_rest():
    output_samples, outputs = (
        OutputSamples(),
        {f"StatefulPartitionedCall:{n}": wire.from_array(X["x"]) for n in range(40)},
    )
    output_samples.drain([], {"m": 1})
    for _ in range(300):
        output_samples.offer(("m", 1, "0" * 64), outputs, outputs, 1.0, from_agent=False)
    header, tensors = output_samples.drain([], {})
    assert len(pack(header, wire.layout_of(tensors))) < MAX_PACKET_BYTES
    assert len(header["answers"]) + header["missed"]["m"] == 300


def test_a_child_that_was_forked_during_a_hold_does_not_keep_it(tmp_path):
    (tmp_path / "run").mkdir()
    lock = SwitchLock(tmp_path / "run/switch.lock")
    with Client(tmp_path).hold():
        assert lock.held()
        inherited = [
            fd
            for fd in map(int, os.listdir("/proc/self/fd"))
            if "switch.lock" in os.path.realpath(f"/proc/self/fd/{fd}")
        ]
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=inherited)
    with child:
        assert (len(inherited), lock.held()) == (1, False)


def test_a_client_that_is_killed_leaves_nothing_behind(served):
    served.client.models()
    program = (
        "import numpy as np, sys; from jetfleet_client import Client; client = Client(sys.argv[1])\n"
        "while True: client.infer('m', {'x': np.ones((9999, 4), 'f')}); print(flush=True)"
    )
    before = served.holdings()
    with subprocess.Popen([sys.executable, "-c", program, served.folder], stdout=subprocess.PIPE) as application:
        application.stdout.readline()
        assert served.holdings()[1] >= 2
        application.kill()
    wait_for(lambda: all(now <= then for now, then in zip(served.holdings(), before, strict=True)), "it to be freed")


def test_past_the_limit_of_connections_a_request_is_refused_at_once(served):
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS):
            stack.enter_context(Connection(inference_socket(str(served.folder)), 30))
        with pytest.raises(Unavailable, match="already has 128"):
            Client(served.folder).infer("m", X)
    wait_for(lambda: served.holdings()[0] < 40)
    assert Client(served.folder).infer("m", X).version == 2


def test_the_agent_and_refusals_go_before_the_requests_that_wait(tmp_path):
    jetson = SimulatedJetson(tmp_path, "8.6.1")
    jetson.misbehave("slow_on_13")
    with Served(tmp_path / "state", jetson.python) as served, ExitStack() as stack:
        served.switch("m", served.build(models.scaler(tmp_path), 1, PROFILES), X)
        served.client.close()
        crowd = [stack.enter_context(Connection(inference_socket(str(served.folder)), 30)) for _ in range(306)]
        layouts = [c.channel.write({"x": wire.from_array(np.full((1, 4), 13, "f"))}) for c in crowd[:100]]
        for connection, layout in zip(crowd, layouts, strict=False):
            connection.channel.send(pack({"op": "infer", "model": "m"}, layout))
        with Connection(control_socket(str(served.folder)), 30) as control:
            assert control.call({"op": "sync"})[0]["from_applications"] < 50
            with pytest.raises(Unavailable, match="already has 128"):
                Client(served.folder).infer("m", X)
            assert control.call({"op": "sync"})[0]["from_applications"] < 50


def test_a_packet_past_the_limit_is_bad_input_and_the_connection_goes_on(served):
    for size in (MAX_PACKET_BYTES - 100, MAX_PACKET_BYTES, 4 * MAX_PACKET_BYTES):
        with pytest.raises(BadInput):
            served.client.infer("m", {"x" * size: X["x"]})
    with Connection(inference_socket(str(served.folder)), 30) as connection:
        connection.channel.send(bytes(MAX_PACKET_BYTES + 1))  # as a client of an earlier release would
        select.select([connection.channel.socket], [], [])
        assert b"may take 160 KiB" in connection.channel.receive().tobytes()
        assert "m" in connection.call({"op": "models"})[0]["models"]


def test_memory_that_could_shrink_or_is_too_small_and_a_deaf_peer_only_lose_their_connection(served):
    def connected():
        raw = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with short_address(inference_socket(str(served.folder))) as address:
            raw.connect(address)
        return raw

    request, unsealed = pack({"op": "infer", "model": "m"}, [("x", "float32", (1, 4))]), os.memfd_create("open")
    os.ftruncate(unsealed, 4096)
    for rights in ([], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [unsealed]))]):
        with connected() as raw:
            raw.sendmsg([request], rights)
            assert raw.recv(100) == b""
    os.close(unsealed)
    with connected() as deaf, pytest.raises(ConnectionError):
        any(not deaf.send(pack({"op": "models"})) for _ in range(100_000))
    assert served.client.infer("m", X).version == 2


def test_the_client_installs_alone_into_python_3_6(served, tmp_path):
    python = other_python("3.6")
    subprocess.run(["cp", "-r", ROOT / "agent/jetfleet_client", tmp_path / "source"], check=True)
    install = [python, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--target", tmp_path / "site"]
    subprocess.run([*install, tmp_path / "source"], check=True)
    program = "import sys, jetfleet_client as j\nwith j.Client(sys.argv[1]).session('m') as s: print(s.run().version)"
    printed = subprocess.check_output([python, "-c", program, served.folder], env={"PYTHONPATH": tmp_path / "site"})
    assert printed == b"2\n"
