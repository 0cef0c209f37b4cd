"""What a model accepts. Every backend is held to it, so a laptop refuses what a Jetson would."""

from typing import Any, Dict, Mapping, NamedTuple, Optional, Sequence

from jetfleet_client.wire import Tensor
from jetfleet_runtime.faults import BAD_INPUT, Fault

Shape = Sequence[int]
Profile = Dict[str, Dict[str, Shape]]  # input name, then min, opt or max


class Interface(NamedTuple):
    inputs: Sequence[Dict[str, Any]]  # name, dtype and shape
    outputs: Sequence[Dict[str, Any]]
    profiles: Sequence[Profile] = ()
    dla_core: Optional[int] = None


def check_inputs(interface: Interface, inputs: Mapping[str, Tensor]) -> None:
    names = [spec["name"] for spec in interface.inputs]
    if set(inputs) != set(names):
        raise Fault(BAD_INPUT, "The model's inputs are {}, but the request has {}.".format(names, sorted(inputs)))
    for spec in interface.inputs:
        name, wanted, tensor = spec["name"], spec["shape"], inputs[spec["name"]]
        if tensor.dtype != spec["dtype"]:
            raise Fault(BAD_INPUT, "Input {!r} must be {}, not {}.".format(name, spec["dtype"], tensor.dtype))
        if len(wanted) != len(tensor.shape) or any(0 <= size != got for size, got in zip(wanted, tensor.shape)):
            raise Fault(
                BAD_INPUT, "Input {!r} must have shape {}, not {}.".format(name, _text(wanted), _text(tensor.shape))
            )
    choose_profile(interface.profiles, inputs)


def choose_profile(profiles: Sequence[Profile], inputs: Mapping[str, Tensor]) -> int:
    """Of the profiles that admit these shapes, the one tuned for the nearest."""
    if not profiles:
        return 0
    fitting = [
        (sum(_distance(inputs[name].shape, limits["opt"]) for name, limits in profile.items()), index)
        for index, profile in enumerate(profiles)
        if all(_within(inputs[name].shape, limits) for name, limits in profile.items())
    ]
    if fitting:
        return min(fitting)[1]
    given = ", ".join("{} is {}".format(name, _text(inputs[name].shape)) for name in profiles[0])
    allowed = "; or ".join(
        ", ".join("{} from {} to {}".format(name, _text(r["min"]), _text(r["max"])) for name, r in profile.items())
        for profile in profiles
    )
    raise Fault(BAD_INPUT, "{}, but the engine takes {}. Push a version with a wider --shape.".format(given, allowed))


def _within(shape: Shape, limits: Dict[str, Shape]) -> bool:
    return all(low <= size <= high for low, size, high in zip(limits["min"], shape, limits["max"]))


def _distance(shape: Shape, best: Shape) -> float:
    return sum(abs(size - ideal) / max(size, ideal, 1) for size, ideal in zip(shape, best))


def _text(shape: Shape) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"
