"""Requests that run side by side: their order, their memory, and who is blamed for a crash."""

import select
import subprocess
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest

from jetfleet_client import wire
from jetfleet_client.channel import pack
from jetfleet_client.connection import Connection
from jetfleet_client.locations import control_socket, inference_socket
from tests.support import models
from tests.support.fleet import wait_for
from tests.support.interpreters import SimulatedJetson, ranges
from tests.support.models import X
from tests.support.serving import Served

PROFILES = [ranges("x", (1, 4), (1, 4), (4, 4))]
THIRTEEN = {"x": np.full((1, 4), 13, "f")}


class Board(Served):
    def __init__(self, folder, driver=(), **config):
        self.jetson, self.stack = SimulatedJetson(folder, "8.6.1", driver=driver), ExitStack()
        super().__init__(folder / "state", self.jetson.python, **config)

    def add(self, name, fault=""):
        self.jetson.misbehave(fault)
        self.switch(name, entry := self.build(models.scaler(self.folder), 1, PROFILES), X)
        return entry

    def send(self, name, inputs):
        """Send a request that has run before, so that it can take the way of a CUDA graph, and do not wait."""
        connection = self.stack.enter_context(Connection(inference_socket(str(self.folder)), 30))
        connection.call({"op": "infer", "model": name}, {"x": wire.from_array(X["x"])})
        connection.channel.send(request(connection, name, inputs))
        return connection

    def restart(self):
        self.process.wait()
        self.stack.close()
        self.__enter__()

    def crashes(self):
        return {name: model["crashes"] for name, model in self.client.models().items()}


def request(connection, name, inputs):
    return pack({"op": "infer", "model": name}, connection.channel.write({"x": wire.from_array(inputs["x"])}))


def answered(connection, wait_s=0):
    return bool(select.select([connection.channel.socket], [], [], wait_s)[0])


@contextmanager
def board(folder, driver=(), **config):
    with Board(folder, driver, **config) as running, running.stack:
        yield running
        running.jetson.misbehave("go_on")


both_ways = pytest.mark.parametrize("driver", [(), ("-DGRAPHS",)], ids=["threads", "graphs"])


@both_ways
def test_a_busy_model_holds_up_neither_another_nor_its_own_next_client(driver, tmp_path):
    with board(tmp_path, driver) as served:
        served.add("tiny")
        served.add("large", "wait_on_13")
        first = served.send("large", THIRTEEN)
        assert served.client.infer("tiny", X).version == served.client.infer("large", X).version == 1
        assert (answered(first), served.client.models()["large"]["streams"]) == (False, 2)
        served.jetson.misbehave("go_on")
        assert answered(first, 30)


@both_ways
def test_past_the_memory_budget_requests_wait_in_order_and_go_to_the_version_that_then_serves(driver, tmp_path):
    with board(tmp_path, driver, overlap_memory_mb=1.5) as served:  # each copy of the stand-in takes 1 MiB
        served.add("m", "wait_on_13")
        late = served.stack.enter_context(Connection(inference_socket(str(served.folder)), 30))
        running = [served.send("m", THIRTEEN) for _ in range(2)]
        wait_for(lambda: (served.folder / "run/engines").read_bytes().count(b"model-") == 2, "both to run")
        for _ in range(2):  # the second is not read until the first is answered
            late.channel.send(request(late, "m", X))
        assert (served.client.models()["m"]["streams"], answered(late)) == (2, False)
        served.switch("m", served.build(models.scaler(tmp_path, 3), 2, PROFILES), X)
        for _ in range(2):
            assert answered(late, 30)
            assert b'"version": 2' in late.channel.receive().tobytes()
        served.jetson.misbehave("go_on")
        for connection in running:
            assert answered(connection, 30)
            assert b'"version": 1' in connection.channel.receive().tobytes()


@both_ways
def test_a_model_is_unloaded_only_after_its_request_even_if_the_client_has_gone(driver, tmp_path):
    with board(tmp_path, driver) as served, Connection(control_socket(str(served.folder)), 30) as control:
        served.add("m", "wait_on_13")
        gone = served.send("m", THIRTEEN)
        wait_for(lambda: b"model-" in (served.folder / "run/engines").read_bytes(), "it to run")
        gone.close()
        control.channel.send(pack({"op": "suspend", "model": "m"}))
        wait_for(lambda: served.client.models()["m"]["state"] == "swapping")
        assert not answered(control)
        served.jetson.misbehave("go_on")
        assert answered(control, 30)


@pytest.mark.parametrize(("driver", "fault"), [((), "crash_on_13"), (("-DGRAPHS",), "fail_on_13")])
def test_a_crash_beside_a_neighbour_is_blamed_on_none_and_the_next_on_its_cause(driver, fault, tmp_path):
    with board(tmp_path, driver) as served:
        served.add("culprit", fault)
        served.add("neighbour", "wait_on_13")
        served.send("neighbour", THIRTEEN)
        served.send("culprit", THIRTEEN)
        served.restart()
        assert served.crashes() == {"culprit": 0, "neighbour": 0}

        culprit = served.stack.enter_context(Connection(inference_socket(str(served.folder)), 30))
        for _ in range(3):
            culprit.call({"op": "infer", "model": "culprit"}, {"x": wire.from_array(X["x"])})
        neighbour = served.send("neighbour", THIRTEEN)
        wait_for(lambda: b"model-" in (served.folder / "run/engines").read_bytes(), "it to run")
        culprit.channel.send(request(culprit, "culprit", THIRTEEN))
        assert served.crashes() == {"culprit": 0, "neighbour": 0}  # it is still up, since they now run apart
        served.jetson.misbehave("go_on")
        assert answered(neighbour, 30)
        assert b'"version": 1' in neighbour.channel.receive().tobytes()
        served.restart()
        assert served.crashes() == {"culprit": 1, "neighbour": 0}


def test_a_hang_is_blamed_on_the_model_that_hung_while_its_neighbour_goes_on(tmp_path):
    with board(tmp_path, request_deadline_s=2) as served:
        served.add("neighbour", "slow_on_13")
        served.add("culprit", "hang_on_13")
        served.send("culprit", THIRTEEN)
        with (
            Connection(inference_socket(str(served.folder)), 30) as busy,
            pytest.raises(Exception, match="ended during"),
        ):
            any(
                not busy.call({"op": "infer", "model": "neighbour"}, {"x": wire.from_array(THIRTEEN["x"])})
                for _ in range(999)
            )
        served.restart()
        hung = {name: model["hung"] for name, model in served.client.models().items()}
        assert (served.crashes(), hung) == ({"neighbour": 0, "culprit": 1}, {"neighbour": False, "culprit": True})


def test_a_copy_that_is_stuck_delays_no_switch_and_a_clean_stop_is_no_crash(tmp_path):
    with board(tmp_path) as served:
        entry = served.add("m", "wait_on_13")
        served.add("other")
        waiting = served.stack.enter_context(Connection(inference_socket(str(served.folder)), 30))
        served.send("m", THIRTEEN)
        waiting.channel.send(request(waiting, "m", THIRTEEN))
        wait_for(lambda: (served.folder / "run/engines").read_bytes().count(b"model-") == 2, "a copy to be warmed")
        served.switch("other", entry | {"version": 2, "build": "second"}, X)
        served.jetson.misbehave("go_on")
        served.process.terminate()
        served.restart()
        assert served.crashes() == {"m": 0, "other": 0}


def test_a_stop_during_a_long_request_or_a_load_is_held_against_no_model(tmp_path):
    with board(tmp_path) as served:
        served.add("m", "wait_on_13")
        served.send("m", THIRTEEN)
        wait_for(lambda: b"model-" in (served.folder / "run/engines").read_bytes(), "the request to start")
        served.process.terminate()
        served.process.wait()
        served.jetson.misbehave("load_terminated")
        assert subprocess.run(served.process.args, check=False).returncode == 0
        served.jetson.misbehave("")
        served.restart()
        assert (served.crashes(), served.client.models()["m"]["state"]) == ({"m": 0}, "serving")


def test_busy_copies_give_their_memory_to_a_build(tmp_path):
    with board(tmp_path) as served, Connection(control_socket(str(served.folder)), 30) as control:
        served.add("m", "wait_on_13")
        for _ in range(2):
            served.send("m", THIRTEEN)
        assert served.client.models()["m"]["streams"] == 2
        control.call({"op": "sync", "building": True})
        served.jetson.misbehave("go_on")
        wait_for(lambda: served.client.models()["m"]["streams"] == 1, timeout=30)
