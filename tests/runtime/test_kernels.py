"""The kernels' source, compiled for the CPU, against NumPy; and the PTX against that source."""

import shutil
import subprocess

from tests.support import frames
from tests.support.interpreters import SimulatedJetson
from tests.support.needs import ROOT, skip_for_want_of
from tests.support.serving import Served


def test_the_ptx_is_what_the_source_compiles_to_and_old_enough_for_jetpack_4(tmp_path):
    if not shutil.which("clang++-14"):
        skip_for_want_of("clang-14, to compile the kernels")
    subprocess.run([ROOT / "scripts/make-kernels", tmp_path / "kernels.ptx"], check=True)
    shipped = (ROOT / "agent/jetfleet_runtime/cuda/kernels.ptx").read_text()
    assert shipped == (tmp_path / "kernels.ptx").read_text(), "run scripts/make-kernels"
    assert ".version 6.3\n.target sm_53\n" in shipped


def test_no_frame_or_output_makes_a_kernel_leave_its_buffers_or_differ_from_numpy(tmp_path):
    jetson = SimulatedJetson(tmp_path, "8.6.1", driver=["-fsanitize=address"])
    cropped_slivers = (c for c in frames.odd_cases(300, 1500) if c.preprocessing[2:4] == ("crop", "pillow"))
    cases = [*frames.odd_cases(150, 400), *(case for case in cropped_slivers if max(case.frame.shape) > 8192)]
    assert Served(tmp_path / "state", jetson.python).check_kernels(cases) is None


def test_kernels_are_used_only_once_they_have_passed_on_this_platform(tmp_path):
    jetson = SimulatedJetson(tmp_path, "8.6.1", driver=["-DWRONG_KERNELS"])
    with Served(tmp_path / "state", jetson.python) as served:
        entry = served.build(frames.spotter(tmp_path))
        frames.serve(served, "unchecked", entry)
        assert frames.found(served.client.predict("unchecked", frames.scene())) == frames.PATCHES
        assert "values differ for a bgr frame" in served.check_kernels()
        frames.serve(served, "failed", entry)
        assert frames.found(served.client.predict("failed", frames.scene())) == frames.PATCHES
        verdict = served.folder / "kernels.json"
        verdict.write_text(
            verdict.read_text().partition(',"problem"')[0].replace(served.facts["fingerprint"], "old")
            + ',"problem":null}'
        )
        frames.serve(served, "passed elsewhere", entry)
        assert [model["kernels"] for model in served.client.models().values()] == [False] * 3
