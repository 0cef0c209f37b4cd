"""Merge what a push gives with its base version and the model's metadata. What is given wins, and then the base."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jetfleet_client.vision.tasks import RAW, TASKS, finds_boxes, kinds_for
from jetfleet_protocol.manifest import Manifest, format_shape
from jetfleet_server.modelfiles.metadata import Metadata
from jetfleet_server.modelfiles.shapes import Input
from jetfleet_server.modelfiles.version_settings import BY_NUMBER, NEVER, VersionSettings
from jetfleet_server.schemas.models import PushRequest


class Base(NamedTuple):
    manifest: Manifest
    labels: Sequence[str]
    metadata: Metadata | None


class Layered(NamedTuple):
    settings: VersionSettings
    labels: list[str]
    kinds: tuple[str, ...]  # the tasks that it may be
    in_order: bool  # the first of them that fits is taken; if not, only one may fit
    sources: dict[str, list[str]]
    warnings: list[str]


def layered(request: PushRequest, base: Base | None, metadata: Metadata | None, inputs: Sequence[Input]) -> Layered:
    given = request.settings.model_dump(exclude_unset=True, exclude_none=True)
    given |= {"labels": list(request.labels)} if request.labels else {}
    stated, warnings = _stated(metadata), list(metadata.warnings) if metadata and "task" not in given else []
    inherited = _inherited(base, given, stated, inputs) if base else {}
    task = given.get("task") or inherited.get("task")
    named = (task,) if "task" in inherited and "task" not in given else kinds_for(task) if task else ()
    known = tuple(kind for kind in stated.pop("task", ()) if kind in TASKS)
    agreed = tuple(kind for kind in known if kind in named or not task)
    if not agreed:
        if metadata and known and task != RAW:
            warnings.append(f"By {metadata.source}, the task is {known[0]}. It is decoded as {task}, as was asked.")
        stated = {"labels": stated["labels"]} if "labels" in stated and named not in ((), (RAW,)) else {}
    elif not task:
        stated["task"] = agreed[0]
    if (
        metadata
        and "labels" not in given
        and inherited.get("labels", stated.get("labels")) != stated.get("labels", inherited.get("labels"))
    ):
        warnings.append(f"The labels are the earlier version's, and differ from those in {metadata.source}.")
    sources = {
        base.manifest.reference if base else "": [key for key in inherited if key not in given],
        metadata.source if metadata else "": [key for key in stated if key not in given and key not in inherited],
    }
    values: dict[str, Any] = {"task": RAW} | stated | inherited | given
    labels = values.pop("labels", [])
    sources = {source: keys for source, keys in sources.items() if keys}
    return Layered(VersionSettings(**values), labels, agreed or named or (RAW,), bool(agreed), sources, warnings)


def _stated(metadata: Metadata | None) -> dict[str, Any]:
    if metadata is None:
        return {}
    values = {"task": metadata.kinds, "labels": list(metadata.labels)}
    return {
        key: value for key, value in (values | metadata.settings.model_dump(exclude_defaults=True)).items() if value
    }


def _inherited(
    base: Base, given: Mapping[str, Any], stated: Mapping[str, Any], inputs: Sequence[Input]
) -> dict[str, Any]:
    """Take the base's settings, but for those that the retraining has changed in the model's own metadata."""
    before, manifest = _stated(base.metadata), base.manifest
    changed = {key for key in before if stated.get(key, before[key]) != before[key]}
    values = _build_settings(manifest)
    if "task" not in changed and manifest.task.kind in kinds_for(given.get("task") or manifest.task.kind):
        # A class keeps its own settings by its name, or by its number if it is being renamed.
        values |= _task_settings(manifest, _kept_names(base.labels, given.get("labels", base.labels)))
        if excluded := values.pop("exclude_classes", None):
            values["exclude_classes"] = [name for name in excluded if name not in given.get("class_thresholds", ())]
    if base.labels:
        values["labels"] = list(base.labels)
    same_inputs = [each.spec for each in inputs] == list(manifest.inputs)
    if not same_inputs or {"size", "max_batch"} & (given.keys() | changed):
        values.pop("shape", None)
        batches = [profile[name].max[0] for profile in manifest.recipe.profiles for name in list(profile)[:1]]
        values |= {"max_batch": max(batches)} if batches and inputs[0].has_dynamic_batch else {}
    if not (same_inputs or -1 in inputs[0].shape[1:]) or ("shape" in given and "size" not in given):
        values.pop("size", None)
    return {key: value for key, value in values.items() if key not in changed}


def _build_settings(manifest: Manifest) -> dict[str, Any]:
    recipe = manifest.recipe
    shapes = [
        ":".join([name, *map(format_shape, (limits.min, limits.opt, limits.max))])
        for profile in recipe.profiles
        for name, limits in profile.items()
    ]
    values = recipe.model_dump(include={"dla_core", "library_tactics"}, exclude_defaults=True)
    # A precision that the graph declares is no setting, and the next graph may declare another.
    values |= {"precision": recipe.precision} if recipe.precision != manifest.original.precision else {}
    return values | {key: value for key, value in {"shape": shapes, "fp32_retry": manifest.fp32_retry}.items() if value}


def _kept_names(old: Sequence[str], new: Sequence[str]) -> Sequence[str]:
    """Give the old labels, or none if the new ones only rename classes and leave each in its place."""
    renamed = [before for before, after in zip(old, new, strict=False) if before != after]
    return () if renamed and set(renamed).isdisjoint(new) else old


def _task_settings(manifest: Manifest, labels: Sequence[str]) -> dict[str, Any]:
    def named(by_class: Mapping[int, Any]) -> dict[str, Any]:
        return {
            labels[i] if i < len(labels) and labels.count(labels[i]) == 1 else f"{BY_NUMBER}{i}": value
            for i, value in by_class.items()
        }

    task = manifest.task
    values: dict[str, Any] = {"task": task.kind}
    if task.preprocessing:
        values["size"] = (task.preprocessing.width, task.preprocessing.height)
        values |= task.preprocessing.model_dump(exclude={"width", "height"})
    if task.kind != RAW:
        decoding = task.decoding.model_dump(exclude_none=True)
        heads = decoding.pop("heads")
        decoding |= {key: named(decoding[key]) for key in ("class_thresholds", "class_box_limits")}
        if finds_boxes(task.kind):
            own = decoding["class_thresholds"]
            decoding["exclude_classes"] = [name for name in own if own[name] == NEVER]
            decoding["class_thresholds"] = {name: value for name, value in own.items() if value != NEVER}
        if task.kind == "classification":
            decoding["head"] = list(heads) or [manifest.outputs[0].name]
        if len(set(heads.values())) > 1 or (task.decoding.activation == "none" and task.kind != "classification"):
            del decoding["activation"]
        if "pose" not in task.kind:
            del decoding["keypoints"]
        values |= {key: value for key, value in decoding.items() if value != {}}
    return values
