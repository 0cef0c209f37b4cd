import json
import sys

import pytest

from jetfleet_client.connection import Connection
from jetfleet_client.locations import control_socket
from jetfleet_runtime.trt.builder import build_fault
from tests.support import models
from tests.support.serving import Served

NO_KERNEL = "Could not find any implementation for node {ForeignNode[conv_6 + Reshape_4]}"


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        (NO_KERNEL, "build_failed"),
        (f"{NO_KERNEL} due to insufficient workspace", "build_failed"),
        (f"Cuda Runtime (out of memory) {NO_KERNEL}", "out_of_memory"),
        ("kOPT values for profile 0 violate shape constraints", "shapes"),
    ],
)
def test_a_failed_build_is_classed_by_its_cause_and_not_by_the_names_of_nodes(reason, kind):
    assert build_fault("8.5.2", reason).kind == kind


def test_a_version_does_not_inherit_the_crashes_of_one_with_the_same_engine(tmp_path):
    served, model = Served(tmp_path / "state", sys.executable, "cpu"), models.scaler(tmp_path)
    (served.folder / "run/crashes.json").write_text(json.dumps({"crashes": {model.stem: 1}, "fatal": []}))
    entry = served.build(model)
    (served.folder / "active.json").write_text(json.dumps({"serving": {"m": entry}}))
    with served, Connection(control_socket(str(served.folder)), 60) as control:
        assert control.call({"op": "sync"})[0]["models"]["m"]["crashes"] == 1
        served.switch("m", entry | {"version": 2}, models.X)
        assert control.call({"op": "sync"})[0]["models"]["m"]["crashes"] == 0
