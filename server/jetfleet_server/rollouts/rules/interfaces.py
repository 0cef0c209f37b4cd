"""Find what an application that was written for one version would notice about another."""

from collections.abc import Sequence

from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.manifest import Manifest, Task, TensorSpec, format_shape
from jetfleet_server.modelfiles.shapes import admitted


def differences(old: Manifest, new: Manifest, old_labels: Sequence[str], new_labels: Sequence[str]) -> list[str]:
    inputs = _tensors("input", old.inputs, new.inputs)
    outputs = _tensors("output", old.outputs, new.outputs)
    return [
        *(inputs or _narrowing(old, new)),
        *outputs,
        *_meaning(old.task, new.task),
        *_labels(old_labels, new_labels),
    ]


def _tensors(what: str, old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> list[str]:
    before, after = ({spec.name: f"{spec.dtype} {format_shape(spec.shape)}" for spec in side} for side in (old, new))
    return [
        *(f"{what} {name!r} is gone" for name in before if name not in after),
        *(f"{what} {name!r} is new" for name in after if name not in before),
        *(
            f"{what} {name!r} was {before[name]} and is {after[name]}"
            for name in before
            if after.get(name, before[name]) != before[name]
        ),
    ]


def _narrowing(old: Manifest, new: Manifest) -> list[str]:
    """Find shapes that the old version takes and the new one does not."""
    for profile in old.recipe.profiles:
        for end in ("min", "max"):
            shapes = {name: getattr(limits, end) for name, limits in profile.items()}
            if not admitted(new.recipe.profiles, shapes):
                return [f"it no longer takes {', '.join(f'{n!r} as {format_shape(s)}' for n, s in shapes.items())}"]
    return []


def _meaning(old: Task, new: Task) -> list[str]:
    """Find changes of task or preprocessing, which change what the same tensors mean.

    Declaring them at all is no change.
    """
    found = [f"its task was {old.kind} and is {new.kind}"] if old.kind not in (RAW, new.kind) else []
    if old.preprocessing and not new.preprocessing:
        return [*found, "it no longer takes pictures"]
    for name in ("color", "scale", "mean", "std") if old.preprocessing else ():
        if (before := getattr(old.preprocessing, name)) != (after := getattr(new.preprocessing, name)):
            found.append(f"its input's {name} was {before} and is {after}")
    return found


def _labels(old: Sequence[str], new: Sequence[str]) -> list[str]:
    if len(old) != len(new):
        return [f"there were {len(old)} labels and are {len(new)}"]
    changed = [index for index in range(len(old)) if old[index] != new[index]]
    more = f", and {len(changed) - 1} more changed" if len(changed) > 1 else ""
    return [f"label {index} was {old[index]!r} and is {new[index]!r}{more}" for index in changed[:1]]
