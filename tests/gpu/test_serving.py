"""The serving process on real engines: page-locked shared memory, CUDA graphs, and the ways without them."""

import pytest

from tests.support.cases import CASES, check_served
from tests.support.serving import Served

GRAPHS = {"two_profiles": True, "int64": True, "mixed_types": True, "non_zero": False, "sized_inside": False}


@pytest.mark.parametrize("python", ["tensorrt_python", "bare_python", "binding_api_python"])
def test_answers_match_with_a_graph_and_where_none_can_be_captured(python, request, tmp_path):
    cases = ["two_profiles", "int64"] if python == "binding_api_python" else list(GRAPHS)
    with Served(tmp_path / "state", request.getfixturevalue(python)) as served:
        for case in cases:
            error = check_served(served, tmp_path, case)
            uses_graph = served.client.models()[case]["cuda_graph"]
            print(f"FIGURE served under {python}, {case}: relative error {error:.1e}, CUDA graph {uses_graph}")
            assert (error <= CASES[case].tolerance, uses_graph) == (True, GRAPHS[case])
