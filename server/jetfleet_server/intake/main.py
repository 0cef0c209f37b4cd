"""From a push request to a manifest: `python -m jetfleet_server.intake.main FOLDER`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx

from jetfleet_protocol.compare import WrongOutput, compare
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File, Graph, Manifest, Precision, Proof, Recipe, Task, Tolerance
from jetfleet_protocol.storage import link_or_copy
from jetfleet_protocol.tensors import Tensors, write_series
from jetfleet_server.intake import graph, samples, task
from jetfleet_server.intake.half import MAX_PROTOBUF_BYTES, to_fp16
from jetfleet_server.intake.job import Bench, Outcome
from jetfleet_server.intake.reference import CannotLoad, run_reference
from jetfleet_server.rules import shapes
from jetfleet_server.schemas import PushRequest

TOLERANCES = {
    "fp32": Tolerance(median=0.02, max=0.10),
    "fp16": Tolerance(median=0.02, max=0.10),
    "int8": Tolerance(median=0.15, max=0.30),
}
SMOKE_ONLY = (
    "With no --samples, devices check made-up inputs and report smoke_only. "
    "That misses FP16 overflow, which often shows only on real data."
)


class Intake:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._request = request = PushRequest.model_validate_json(bench.request.read_bytes())
        self.warnings: list[str] = []
        for file in request.files:
            link_or_copy(bench.path(file), bench.root / "model" / file.name)
        self._path = bench.root / "model" / request.files[0].name

    def manifest(self) -> Manifest:
        request, settings = self._request, self._request.settings
        model = graph.load_graph(self._path)
        inputs, outputs, declared = graph.inputs_of(model), graph.outputs_of(model), graph.declared_precision(model)
        del model  # ONNX Runtime loads a copy of its own
        precision = self._precision(declared)
        ranges = shapes.parse_ranges(settings.shapes, inputs)
        preprocessing = task.preprocessing_for(settings, inputs)
        real = samples.load_samples(self._named(request.samples), inputs, ranges, preprocessing)
        profiles = shapes.resolve_profiles(inputs, ranges, [sample.shapes for sample in real])
        samples.require_admitted(real, profiles)
        if not real:
            self.warnings.append(SMOKE_ONLY)
        used = real or samples.made_up_samples(inputs, profiles)
        given = samples.load_expected(self._named(request.expected), outputs, real) if request.expected else None
        expected = given or run_reference(self._path, used)
        task.require_fitting_outputs(settings.task, expected[0], request.labels)
        proof = Proof(
            samples=self._series("samples.npz", [sample.arrays for sample in used]),
            expected=self._series("expected.npz", expected),
            count=len(used),
            real=bool(real),
            tolerance=TOLERANCES["int8" if declared == "int8" else precision],
        )
        if given:
            self._second_opinion(proof, given, used)
        return Manifest(
            name=request.name,
            version=1,  # the registry gives the number and the digest
            digest=request.files[0].sha256,
            original=Graph(files=request.files, precision=declared),
            variants=self._fp16_variant() if declared == "fp32" and precision != "fp32" else (),
            inputs=tuple(given.spec for given in inputs),
            outputs=outputs,
            recipe=Recipe(
                precision=precision,
                profiles=profiles,
                dla_core=settings.dla_core,
                library_tactics=settings.library_tactics,
                calibration_cache=request.calibration_cache
                and request.calibration_cache.model_copy(update={"name": "calibration.cache"}),
            ),
            proof=proof,
            task=Task(kind=settings.task, preprocessing=preprocessing, labels=self._labels()),
        )

    def _precision(self, declared: Precision) -> Precision:
        request = self._request
        precision = request.settings.precision or ("int8" if request.calibration_cache else declared)
        if request.expected and not request.samples:
            raise JetfleetError("--expected gives outputs, but not the inputs that they belong to.", "Add --samples.")
        if precision == "int8" and declared != "int8" and not (request.samples or request.calibration_cache):
            raise JetfleetError(
                "INT8 needs the ranges of real data, and the model has no Q/DQ nodes.",
                "Add --samples or --calibration-cache.",
            )
        if request.calibration_cache:
            if precision != "int8" or declared == "int8":
                raise JetfleetError("A calibration cache is only for INT8 without Q/DQ nodes.", "Leave it out.")
            with self._bench.path(request.calibration_cache).open("rb") as cache:
                if cache.read(4) != b"TRT-":
                    raise JetfleetError(
                        f"{request.calibration_cache.name} is not a TensorRT calibration cache.",
                        "One starts with a line like TRT-8502-EntropyCalibration2.",
                    )
        if request.settings.dla_core is not None and precision == "fp32":
            raise JetfleetError("The DLA cannot compute in FP32.", "Add --precision fp16 or int8.")
        return precision

    def _second_opinion(self, proof: Proof, expected: list[Tensors], used: list[samples.Sample]) -> None:
        try:
            with suppress(CannotLoad):
                compare(proof, expected, run_reference(self._path, used))
        except WrongOutput as wrong:
            self.warnings.append(
                f"ONNX Runtime does not give the --expected outputs, so devices may refuse too. {wrong}"
            )

    def _fp16_variant(self) -> tuple[Graph, ...]:
        size = sum(file.size for file in self._request.files)
        folder = self._bench.root / "fp16"
        folder.mkdir()
        try:
            half = to_fp16(graph.load_whole(self._path), size)
            onnx.save(
                half, folder / "fp16.onnx", save_as_external_data=size > MAX_PROTOBUF_BYTES, location="fp16.weights"
            )
        except Exception as error:  # the converter fails in many ways, and only TensorRT 11 needs its result
            self.warnings.append(f"No FP16 graph could be made ({error}), so TensorRT 11 will build FP32.")
            return ()
        files = tuple(map(self._bench.add, sorted(folder.iterdir())))
        return (Graph(purpose="fp16", files=files, precision="fp16", since=(11, 0)),)

    def _labels(self) -> File | None:
        if not self._request.labels:
            return None
        path = self._bench.root / "labels.txt"
        path.write_text("".join(f"{' '.join(label.split())}\n" for label in self._request.labels), encoding="utf-8")
        return self._bench.add(path)

    def _series(self, name: str, series: list[Tensors]) -> File:
        write_series(self._bench.root / name, series)
        return self._bench.add(self._bench.root / name)

    def _named(self, files: Sequence[File]) -> list[tuple[str, Path]]:
        return [(file.name, self._bench.path(file)) for file in files]


def examine(bench: Bench) -> Outcome:
    try:
        intake = Intake(bench)
        return Outcome(manifest=intake.manifest(), warnings=tuple(intake.warnings))
    except JetfleetError as error:
        return Outcome(cause=error.cause, remedy=error.remedy)
    except MemoryError:
        return Outcome(cause="The server ran out of memory reading the model.", remedy="Use smaller shapes or samples.")


if __name__ == "__main__":
    with suppress(OSError):  # if memory runs out, the kernel should end this process and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    BENCH = Bench(Path(sys.argv[1]))
    BENCH.outcome.write_text(examine(BENCH).model_dump_json())
