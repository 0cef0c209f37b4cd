"""From a push request to a manifest: `python -m jetfleet_server.intake.main FOLDER`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.encoding import digest_of
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.manifest import File, Graph, Manifest, Preprocessing, Profile, Proof, Recipe, Task, TensorSpec
from jetfleet_protocol.program import one_line
from jetfleet_protocol.storage import link_or_copy
from jetfleet_protocol.tensors import Tensors, read_series, write_series
from jetfleet_server.intake import dataflow, graph, proof, samples
from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.fitting import Evidence, NoTaskFits, fitted_task, fitting_kind
from jetfleet_server.intake.layers import Base, layered
from jetfleet_server.intake.operator_table import Survey
from jetfleet_server.intake.operator_usage import take_operator_usage
from jetfleet_server.intake.preprocessing import preprocessing_for, takes_picture
from jetfleet_server.intake.recipe import precision_for, require_calibration_cache
from jetfleet_server.intake.reference import CannotLoad
from jetfleet_server.intake.variants import Variants
from jetfleet_server.intake.workspace import Job, Outcome, Workspace
from jetfleet_server.modelfiles import metadata, shapes, tolerances
from jetfleet_server.modelfiles.formats import require_onnx
from jetfleet_server.modelfiles.weights import weight_files


class Trial(NamedTuple):
    """The model's answers to its samples, under one preprocessing."""

    preprocessing: Preprocessing | None
    profiles: tuple[Profile, ...]
    samples: list[samples.Sample]
    real: bool
    references: proof.References


class Intake:
    def __init__(self, workspace: Workspace) -> None:
        """Read the graph, and keep only facts about it, since ONNX Runtime loads a copy of its own."""
        self._workspace, self._job = workspace, Job.model_validate_json(workspace.job.read_bytes())
        self._request, self._base = self._job.request, self._job.base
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
        self._activated = dataflow.activated_outputs(model)
        self._tensors = {name for node in graph.nodes(model) for name in (*node.input, *node.output)}
        self._same_model = bool(self._base and self._base.original.files[0].sha256 == files[0].sha256)
        self._layers = layered(self._request, self._read_base(), self._read_metadata(), self._inputs)
        self._settings, self._warnings = self._layers.settings, self._layers.warnings

    def outcome(self) -> Outcome:
        manifest, used, found = self._draft()
        if manifest.digest in self._job.known_digests:
            return Outcome(duplicate_of=manifest.digest, sources=self._layers.sources)
        variants = Variants(self._workspace, self._path, self._original, self._operator_usage)

        def verify(path: Path, exact: bool) -> None:
            if found.computed:  # if not, only the devices' own check covers it
                proof.require_same_answers(path, used, manifest, found.computed, exact, self._ranked)

        variants.add_rewritten(verify)
        if self._original.precision == "fp32" and manifest.recipe.precision != "fp32":
            variants.add_fp16(verify)
        return Outcome(
            manifest=manifest.model_copy(update={"variants": tuple(variants.graphs)}),
            survey=Survey(graphs=variants.usage_by_purpose, runs_on_cpu=found.computed is not None),
            warnings=(*self._warnings, *variants.warnings),
            sources=self._layers.sources,
        )

    def _read_base(self) -> Base | None:
        if (base := self._base) is None:
            return None
        labels = self._workspace.path(base.task.labels).read_text("utf-8").splitlines() if base.task.labels else []
        return Base(base, labels, metadata.in_onnx(self._workspace.path(base.original.files[0])))

    def _read_metadata(self) -> metadata.Metadata | None:
        found = metadata.in_onnx(self._path) or self._request.metadata
        if found is None or not takes_picture(self._inputs):
            return found and metadata.Metadata(source=found.source, labels=found.labels)
        ranges = shapes.parse_ranges(self._request.settings.shape, self._inputs)
        if -1 in self._inputs[0].shape[1:] and not samples.usual_shape(
            self._named(self._request.samples), self._inputs, ranges
        ):
            return found
        return found.model_copy(update={"settings": found.settings.model_copy(update={"size": None})})

    def _lay_out_model(self) -> tuple[Path, tuple[File, ...]]:
        first, *others = self._job.model_files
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
        if request.expected and not request.samples:
            raise JetfleetError("--expected gives outputs, but not the inputs that they belong to.", "Add --samples.")
        cache = self._calibration_cache()
        has_samples = bool(request.samples or (self._base and self._base.proof.real))
        precision = precision_for(
            settings, self._original.precision, has_samples, bool(cache or request.calibration_cache)
        )
        kind, trial = self._settle_task()
        self._warnings += shapes.unmet_batch(inputs, trial.profiles, settings.max_batch)
        labels = list(map(one_line, self._layers.labels)) if kind != RAW or request.labels else []
        task, labels, doubts = fitted_task(
            kind, settings, trial.preprocessing, self._evidence(trial), labels, request.labels_from_one
        )
        self._warnings += doubts
        profiles, used, found = trial.profiles, trial.samples, trial.references
        recipe = Recipe(
            precision=precision,
            profiles=profiles,
            dla_core=settings.dla_core,
            library_tactics=settings.library_tactics,
            calibration_cache=cache,
        )
        manifest = Manifest(
            name=request.name,
            version=1,  # the registry gives the number
            digest=self._original.files[0].sha256,
            original=self._original,
            inputs=tuple(given.spec for given in inputs),
            outputs=self._outputs,
            recipe=recipe,
            proof=self._proof(task, recipe, trial),
            task=task.model_copy(update={"labels": self._labels_file(labels)}),
            fp32_retry=settings.fp32_retry and precision != "fp32",
        )
        return (
            manifest.model_copy(update={"digest": _digest(manifest, found.expected is not found.computed)}),
            used,
            found,
        )

    def _settle_task(self) -> tuple[str, Trial]:
        """Run the model as the likeliest task would, and again if its outputs show one that is prepared otherwise."""
        layers = self._layers
        trial = self._trial(self._preprocessing(layers.kinds[0]))
        try:
            kind = fitting_kind(
                layers.kinds, layers.in_order, self._settings, trial.preprocessing, self._evidence(trial)
            )
        except NoTaskFits as misfit:
            if self._request.settings.task or self._base:
                raise
            # The pictures are still prepared as the metadata says.
            self._warnings.append(f"It stays raw, although its metadata names a task. {misfit}")
            return RAW, trial
        preprocessing = self._preprocessing(kind)
        return kind, trial if preprocessing == trial.preprocessing else self._trial(preprocessing)

    def _preprocessing(self, kind: str) -> Preprocessing | None:
        ranges, files = shapes.parse_ranges(self._settings.shape, self._inputs), self._named(self._request.samples)
        return preprocessing_for(
            kind, self._settings, self._inputs, lambda: samples.usual_shape(files, self._inputs, ranges)
        )

    def _trial(self, preprocessing: Preprocessing | None) -> Trial:
        request, inputs, base = self._request, self._inputs, self._base
        ranges = shapes.parse_ranges(self._settings.shape, inputs)
        real = samples.load_samples(self._named(request.samples), inputs, ranges, preprocessing)
        if base and not real:
            real = samples.inherited_samples(
                base, self._workspace.path(base.proof.samples), inputs, ranges, preprocessing
            )
        pictures = [samples.blank_picture(inputs, ranges, preprocessing)] if preprocessing else []
        profiles = shapes.resolve_profiles(
            inputs, ranges, [s.shapes for s in real + pictures], self._settings.max_batch
        )
        samples.require_admitted(real + pictures, profiles)
        used = real or samples.made_up_samples(inputs, profiles, preprocessing)
        given = samples.load_expected(self._named(request.expected), self._outputs, real) if request.expected else None
        try:
            found = proof.references(self._path, self._operator_usage, used, given)
        except CannotLoad:
            if not (base and self._same_model and not request.samples and preprocessing == base.task.preprocessing):
                raise
            found = proof.References(list(read_series(self._workspace.path(base.proof.expected))), None)
        proof.require_numbers(used, found.expected)
        return Trial(preprocessing, profiles, used, bool(real), found)

    def _evidence(self, trial: Trial) -> Evidence:
        batches = [(*sample.shapes[self._inputs[0].name], 1)[0] for sample in trial.samples]
        return Evidence(trial.references.expected, batches, self._activated)

    def _proof(self, task: Task, recipe: Recipe, trial: Trial) -> Proof:
        used, real, found, base = trial.samples, trial.real, trial.references, self._base
        limits = tolerances.limits_for(recipe.precision, self._original.precision)
        usual = tolerances.default_comparators(task.kind, limits, found.expected[0], set(self._decided), real)
        if base and base.proof.real and _checked_alike(base, task, recipe, self._original, self._outputs):
            usual = list(base.proof.comparators)  # with the tolerances that it was given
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
        cache, base = self._request.calibration_cache, self._base
        if not cache and base and base.recipe.calibration_cache and self._settings.precision == "int8":
            if self._same_model:
                return base.recipe.calibration_cache
            self._warnings.append(
                f"The calibration cache of {base.reference} is for its weights, so the samples calibrate this one."
            )
        if cache and self._original.precision == "int8":
            self._warnings.append(f"{cache.name} is not used: the model's Q/DQ nodes hold its ranges.")
            return None
        if cache:
            require_calibration_cache(cache.name, self._workspace.path(cache), self._tensors)
        return cache and cache.model_copy(update={"name": "calibration.cache"})

    def _labels_file(self, labels: Sequence[str]) -> File | None:
        if not labels:
            return None
        path = self._workspace.root / "labels.txt"
        path.write_text("".join(f"{label}\n" for label in labels), encoding="utf-8")
        return self._workspace.add(path)

    def _series(self, name: str, series: list[Tensors]) -> File:
        write_series(self._workspace.root / name, series)
        return self._workspace.add(self._workspace.root / name)

    def _named(self, files: Sequence[File]) -> list[tuple[str, Path]]:
        return [(file.name, self._workspace.path(file)) for file in files]


def _checked_alike(base: Manifest, task: Task, recipe: Recipe, original: Graph, outputs: Sequence[TensorSpec]) -> bool:
    before = (base.task.kind, base.recipe.precision, base.original.precision, [(o.name, o.dtype) for o in base.outputs])
    return before == (task.kind, recipe.precision, original.precision, [(o.name, o.dtype) for o in outputs])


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
        first = Job.model_validate_json(workspace.job.read_bytes()).model_files[0]
        if complaint := graph.invalidity(workspace.path(first)):
            return Outcome(cause=f"{first.name} is not valid ONNX: {complaint}.", remedy="Export it again.")
        raise


if __name__ == "__main__":
    WORKSPACE = Workspace(Path(sys.argv[1]))
    WORKSPACE.outcome.write_text(examine(WORKSPACE).model_dump_json())
