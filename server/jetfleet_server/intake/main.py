"""From a push request to a manifest: `python -m jetfleet_server.intake.main FOLDER`."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File, Graph, Manifest, Proof, Recipe, Task
from jetfleet_protocol.program import one_line
from jetfleet_protocol.storage import link_or_copy
from jetfleet_protocol.tensors import Tensors, write_series
from jetfleet_server.intake import dataflow, graph, proof, samples
from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.intake.operator_usage import take_operator_usage
from jetfleet_server.intake.recipe import precision_for, require_calibration_cache
from jetfleet_server.intake.task import fitted_task, preprocessing_for
from jetfleet_server.intake.variants import Variants
from jetfleet_server.intake.workspace import Job, Outcome, Workspace
from jetfleet_server.modelfiles import shapes, tolerances
from jetfleet_server.modelfiles.formats import require_onnx
from jetfleet_server.modelfiles.labels import labels_in_literal
from jetfleet_server.modelfiles.weights import weight_files


class Intake:
    def __init__(self, workspace: Workspace) -> None:
        """Read the graph, and keep only facts about it, since ONNX Runtime loads a copy of its own."""
        self._workspace, self._job = workspace, Job.model_validate_json(workspace.job.read_bytes())
        self._request, self._settings = self._job.request, self._job.request.settings
        self._warnings: list[str] = []
        self._path, files = self._lay_out_model()
        model = graph.load_graph(self._path)
        constants = Constants(model, self._path.parent)
        self._inputs, self._outputs = graph.inputs_of(model), graph.outputs_of(model)
        self._original = Graph(
            files=files, precision=graph.declared_precision(model), keep_fp32=dataflow.overflow_prone(model, constants)
        )
        self._operator_usage = take_operator_usage(model, constants)
        self._ranked = dataflow.outputs_after(model, dataflow.RANKING)
        self._decided = dataflow.outputs_after(model, dataflow.DECIDING)
        self._ends_in_scores = dataflow.ends_in_scores(model)
        embedded = next((entry.value for entry in model.metadata_props if entry.key == "names"), "")
        labels = self._request.labels or (labels_in_literal(embedded) if self._settings.task != RAW else ())
        self._labels = list(map(one_line, labels))

    def outcome(self) -> Outcome:
        manifest, used, found = self._draft()
        if manifest.digest in self._job.known_digests:
            return Outcome(duplicate_of=manifest.digest)
        variants = Variants(self._workspace, self._path, self._original, self._operator_usage)

        def verify(path: Path, exact: bool) -> None:
            if found.computed:  # if not, only the devices' own check covers it
                proof.require_same_answers(path, used, manifest, found.computed, exact)

        variants.add_rewritten(verify)
        if self._original.precision == "fp32" and manifest.recipe.precision != "fp32":
            variants.add_fp16(verify)
        return Outcome(
            manifest=manifest.model_copy(update={"variants": tuple(variants.graphs)}),
            survey=Survey(graphs=variants.censuses, runs_on_cpu=found.computed is not None),
            warnings=(*self._warnings, *variants.warnings),
        )

    def _lay_out_model(self) -> tuple[Path, tuple[File, ...]]:
        first, *others = self._request.files
        offered, source = {file.name: file for file in others}, self._workspace.path(first)
        require_onnx(source, first.name)
        names = weight_files(source, first.name, lambda name: offered[name].size if name in offered else None)
        files = (first.model_copy(update={"name": Path(first.name).name}), *(offered[name] for name in names))
        if files[0].name in names:
            raise JetfleetError(f"{first.name} names itself as its weight file.", "Export it again.")
        for file in files:
            link_or_copy(self._workspace.path(file), self._workspace.root / "model" / file.name)
        return self._workspace.root / "model" / files[0].name, files

    def _draft(self) -> tuple[Manifest, list[samples.Sample], proof.References]:
        request, settings, inputs = self._request, self._settings, self._inputs
        precision = precision_for(request, self._original.precision)
        if request.expected and not request.samples:
            raise JetfleetError("--expected gives outputs, but not the inputs that they belong to.", "Add --samples.")
        ranges, files = shapes.parse_ranges(settings.shape, inputs), self._named(request.samples)
        preprocessing = preprocessing_for(settings, inputs, lambda: samples.usual_shape(files, inputs, ranges))
        real = samples.load_samples(files, inputs, ranges, preprocessing)
        pictures = [samples.blank_picture(inputs, ranges, preprocessing)] if preprocessing else []
        profiles = shapes.resolve_profiles(inputs, ranges, [s.shapes for s in real + pictures], settings.max_batch)
        samples.require_admitted(real + pictures, profiles)
        self._warnings += shapes.unmet_batch(inputs, profiles, settings.max_batch)
        used = real or samples.made_up_samples(inputs, profiles)
        given = samples.load_expected(self._named(request.expected), self._outputs, real) if request.expected else None
        found = proof.references(self._path, self._operator_usage, used, given)
        proof.require_numbers(used, found.expected)
        task = fitted_task(settings, preprocessing, found.expected, self._labels, self._ends_in_scores)
        recipe = Recipe(
            precision=precision,
            profiles=profiles,
            dla_core=settings.dla_core,
            library_tactics=settings.library_tactics,
            calibration_cache=self._calibration_cache(),
        )
        manifest = Manifest(
            name=request.name,
            version=1,  # the registry gives the number
            digest=request.files[0].sha256,
            original=self._original,
            inputs=tuple(given.spec for given in inputs),
            outputs=self._outputs,
            recipe=recipe,
            proof=self._proof(task, recipe, used, found),
            task=task.model_copy(update={"labels": self._labels_file()}),
            fp32_retry=settings.fp32_retry and precision != "fp32",
        )
        return manifest.model_copy(update={"digest": _digest(manifest, bool(given))}), used, found

    def _proof(self, task: Task, recipe: Recipe, used: list[samples.Sample], found: proof.References) -> Proof:
        real, limits = bool(self._request.samples), tolerances.limits_for(recipe.precision, self._original.precision)
        usual = tolerances.default_comparators(task.kind, limits, found.expected[0], set(self._decided), real)
        comparators = tolerances.overridden(usual, self._settings.tolerance)
        warnings, real = proof.doubts(comparators, task, found, self._ranked, real, limits == tolerances.CALIBRATED)
        self._warnings += warnings
        return Proof(
            samples=self._series("samples.npz", [sample.stored for sample in used]),
            expected=self._series("expected.npz", found.expected),
            count=len(used),
            real=real,
            comparators=comparators,
        )

    def _calibration_cache(self) -> File | None:
        cache = self._request.calibration_cache
        if cache and self._original.precision == "int8":
            self._warnings.append(f"{cache.name} is not used: the model's Q/DQ nodes hold its ranges.")
            return None
        if cache:
            require_calibration_cache(cache.name, self._workspace.path(cache))
        return cache and cache.model_copy(update={"name": "calibration.cache"})

    def _labels_file(self) -> File | None:
        if not self._labels:
            return None
        path = self._workspace.root / "labels.txt"
        path.write_text("".join(f"{label}\n" for label in self._labels), encoding="utf-8")
        return self._workspace.add(path)

    def _series(self, name: str, series: list[Tensors]) -> File:
        write_series(self._workspace.root / name, series)
        return self._workspace.add(self._workspace.root / name)

    def _named(self, files: Sequence[File]) -> list[tuple[str, Path]]:
        return [(file.name, self._workspace.path(file)) for file in files]


def _digest(manifest: Manifest, expected_was_given: bool) -> str:
    """Hash what the push means, however it was spelt. Computed outputs are left out, as their last bits can differ."""
    (first, *weights), held_to = manifest.original.files, manifest.proof
    evidence = (held_to.samples.sha256, expected_was_given and held_to.expected.sha256, held_to.real)
    return digest_of(
        first.sha256, weights, manifest.recipe, manifest.fp32_retry, evidence, held_to.comparators, manifest.task
    )


def examine(workspace: Workspace) -> Outcome:
    try:
        return Intake(workspace).outcome()
    except JetfleetError as error:
        return Outcome(cause=error.cause, remedy=error.remedy)
    except MemoryError:
        return Outcome(cause="The server ran out of memory reading the model.", remedy="Use smaller shapes or samples.")
    except (IndexError, KeyError, TypeError, ValueError):  # what a malformed node or tensor leads to
        request = Job.model_validate_json(workspace.job.read_bytes()).request
        if complaint := graph.invalidity(workspace.path(request.files[0])):
            return Outcome(cause=f"{request.files[0].name} is not valid ONNX: {complaint}.", remedy="Export it again.")
        raise


if __name__ == "__main__":
    with suppress(OSError):  # if memory runs out, the kernel should end this process and not the server
        Path("/proc/self/oom_score_adj").write_text("1000")
    WORKSPACE = Workspace(Path(sys.argv[1]))
    WORKSPACE.outcome.write_text(examine(WORKSPACE).model_dump_json())
