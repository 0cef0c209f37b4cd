"""`predict` on real engines: the kernels as the driver compiles them, inside CUDA graphs, on several streams."""

import numpy as np
import pytest

from tests.support import detectors, frames, models
from tests.support.serving import Served


def test_no_frame_or_output_makes_a_kernel_leave_its_buffers_or_differ_from_numpy(tensorrt_python, tmp_path):
    served = Served(tmp_path / "state", tensorrt_python)
    assert served.check_kernels() is None
    assert served.check_kernels(list(frames.odd_cases(300, 1500))) is None


@pytest.mark.parametrize("python", ["tensorrt_python", "bare_python", "binding_api_python"])
def test_frames_give_the_same_boxes_through_the_kernels_as_through_numpy(python, request, tmp_path):
    with Served(tmp_path / "state", request.getfixturevalue(python)) as served:
        small, large = (served.build(frames.spotter(tmp_path, side)) for side in (64, 128))
        for kernels in (False, True):
            assert not kernels or served.check_kernels() is None
            for filter in ("opencv", "pillow"):
                frames.serve(served, filter, small, filter=filter)
                frames.check_colours_and_strides(served.client, filter)
                assert served.client.models()[filter].items() >= {"kernels": kernels, "cuda_graph": True}.items()
        frames.check_swaps_under_load(served, small, large, 20)
        frames.serve(served, "crowded", served.build(frames.spotter(tmp_path, 256)))
        frames.check_every_cell_is_a_candidate(served.client, "crowded", 256)


def test_an_engine_whose_outputs_cannot_be_written_in_place_still_takes_frames(tensorrt_python, tmp_path):
    """Its number of rows depends on the data."""
    nodes = [
        models.node("ReduceMax", ["images"], ["brightest"], keepdims=0),
        models.node("Less", ["needed", "brightest"], ["seen"]),
        models.node("NonZero", ["seen"], ["places"]),
        models.node("Gather", ["objects", "places"], ["output0"]),
    ]
    weights = {"needed": np.float32([0.5, 0.9]), "objects": detectors.OBJECTS}
    model = models.save(tmp_path, nodes, {"images": [1, 3, 64, 64]}, {"output0": [1, "found", 6]}, weights)
    with Served(tmp_path / "state", tensorrt_python) as served:
        assert served.check_kernels() is None
        task = frames.task().model_copy(update={"kind": "yolo-e2e"})
        served.switch("m", served.for_pictures(served.build(model), task, detectors.LABELS), {})
        for level, labels in [(255, ["person", "car"]), (200, ["person"]), (0, []), (255, ["person", "car"])]:
            assert served.client.predict("m", np.full((64, 64, 3), level, np.uint8)).labels == labels
        assert served.client.models()["m"]["kernels"]
