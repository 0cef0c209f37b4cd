"""Hold the forecast to a real parser, on the single-node tests that come with ONNX.

python -m benchmarks.forecast FOLDER --python /usr/bin/python3    # one that has tensorrt, and a GPU
python -m benchmarks.forecast FOLDER --rtx                        # TensorRT for RTX, which needs no GPU

Each test is pushed with its own inputs as samples. FOLDER keeps those pushes, and each release's answers, so that a
later run asks only about graphs that have changed. Delete its `pushes.json` after changing the intake.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import Manifest
from jetfleet_server.intake.forecast import MAYBE, NO, YES, forecasts
from jetfleet_server.intake.operator_table import Survey
from tests.support import values
from tests.support.intake import Pushed

RTX_RELEASE = "11.0"  # whose parser it has, as near as is known
ASK = """
import importlib, json, sys
trt = [importlib.import_module(name) for name in sys.argv[1].split()][-1]
class Quiet(trt.ILogger):
    def log(self, severity, message): pass
logger = Quiet()
if hasattr(trt, "init_libnvinfer_plugins"): trt.init_libnvinfer_plugins(logger, "")
builder, flag = trt.Builder(logger), getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
for path in sys.argv[2:]:
    network = builder.create_network(0 if flag is None else 1 << int(flag))
    parser = trt.OnnxParser(network, logger)
    parsed = parser.parse_from_file(path)
    error = None if parsed else parser.get_error(0).desc()[:300] if parser.num_errors else "?"
    print("=" + json.dumps(error), flush=True)
    del parser, network
"""


def push(case):
    """Returns the manifest, the survey and each graph's bytes, or None if the push is refused."""
    content, arrays = case
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        (model := Path(scratch, "model.onnx")).write_bytes(content)
        np.savez(samples := Path(scratch, "samples.npz"), **arrays)
        try:
            pushed = Pushed(model, samples=samples)
        except JetfleetError:
            return None
        firsts = [graph.files[0] for graph in (pushed.manifest.original, *pushed.manifest.variants)]
        graphs = {file.sha256: pushed.path(file).read_bytes() for file in firsts}
    return pushed.manifest.model_dump_json(), pushed.survey.model_dump_json(), graphs


def push_all(folder):
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = [test for test in collect_testcases(None) if len(test.model.graph.node) == 1]
    cases, pushes = {}, {}
    for test in tests:
        arrays = dict(zip((value.name for value in test.model.graph.input), test.data_sets[0][0], strict=False))
        if all(isinstance(array, np.ndarray | np.generic) and array.dtype.kind in "biuf" for array in arrays.values()):
            cases[test.name] = (test.model.SerializeToString(), arrays)
    with ProcessPoolExecutor() as pool:
        for name, pushed in zip(cases, pool.map(push, cases.values(), chunksize=20), strict=True):
            if pushed:
                pushes[name] = pushed[:2]
                for digest, content in pushed[2].items():
                    (folder / f"{digest}.onnx").write_bytes(content)
    print(f"ONNX {onnx.__version__} has {len(tests)} single-node tests, and {len(pushes)} of them can be pushed.")
    return pushes


def ask(python, module, paths):
    """Yields each graph's error, or None if it parses. A crash counts as an error, and the rest go to a new process."""
    while paths:
        done = subprocess.run([python, "-c", ASK, module, *paths], capture_output=True, text=True, errors="replace")
        errors = [json.loads(line[1:]) for line in done.stdout.splitlines() if line.startswith("=")]
        assert done.returncode <= 0 or errors, done.stderr
        errors += ["The parser crashed."] * (len(errors) < len(paths))
        yield from errors
        paths = paths[len(errors) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python")
    parser.add_argument("--rtx", action="store_true")
    parser.add_argument("--release", help="judge by the answers that FOLDER has from this release, and ask no parser")
    options = parser.parse_args()
    (folder := options.folder).mkdir(exist_ok=True)
    if not (folder / "pushes.json").exists():
        (folder / "pushes.json").write_text(json.dumps(push_all(folder)))
    stored = json.loads((folder / "pushes.json").read_text())
    pushes = {name: (Manifest.model_validate_json(m), Survey.model_validate_json(s)) for name, (m, s) in stored.items()}
    python, module = (
        options.python or sys.executable,
        "tensorrt_rtx_libs tensorrt_rtx_bindings" if options.rtx else "tensorrt",
    )
    version = [python, "-c", "import tensorrt; print(tensorrt.__version__)"]
    release = options.release or (RTX_RELEASE if options.rtx else subprocess.check_output(version, text=True).strip())
    platform, path = values.platform(release), folder / f"answers-{release}.json"
    graphs = {name: [g.files[0].sha256 for g in m.graphs_for(platform.tensorrt)] for name, (m, _) in pushes.items()}
    errors = json.loads(path.read_text()) if path.exists() else {}
    unknown = sorted({digest for digests in graphs.values() for digest in digests} - errors.keys())
    if not options.release:
        errors |= dict(zip(unknown, ask(python, module, [folder / f"{d}.onnx" for d in unknown]), strict=True))
        path.write_text(json.dumps(errors))
    counts = Counter()
    for name, (manifest, survey) in pushes.items():
        forecast, answers = (
            forecasts(manifest, survey, {"device": platform})[0],
            [errors.get(d, "?") for d in graphs[name]],
        )
        parses = None in answers  # a device tries each graph in turn
        counts[forecast.parses, parses] += 1
        if forecast.parses == (NO if parses else YES):
            print(f"false {forecast.parses}: {name}:", *(forecast.obstacles[0].cause if parses else answers[0]).split())
    for word in (YES, MAYBE, NO):
        print(f"TensorRT {release}, {word}: {counts[word, True]} parsed, and {counts[word, False]} were refused")


if __name__ == "__main__":
    main()
