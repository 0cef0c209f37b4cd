"""A version's settings, checks and forecasts in words."""

from collections import defaultdict

from jetfleet_client.vision.tasks import RAW, decoder_of, finds_boxes
from jetfleet_protocol.compare import DISTANCES
from jetfleet_protocol.manifest import BoxLimits, Comparator, Graph, Preprocessing, Proof, Task
from jetfleet_protocol.quality import figures_text, gated
from jetfleet_protocol.status import ModelStatus
from jetfleet_protocol.wording import counted, some
from jetfleet_server.intake.forecast import NO, YES
from jetfleet_server.schemas.accuracy import AccuracyView
from jetfleet_server.schemas.models import CheckView


def evidence(proof: Proof) -> str:
    return counted(proof.count, "real sample") if proof.real else "smoke_only"


def preprocessing_text(settings: Preprocessing) -> str:
    def numbers(values: tuple[float, ...]) -> str:
        return " ".join(f"{value:.4g}" for value in values)

    padding = f" on {settings.pad}" if settings.resize.startswith("letterbox") else ""
    padding += f" from {settings.crop_share:.3g} of the shorter side" if settings.crop_share < 1 else ""
    scale = f"1/{1 / settings.scale:.5g}" if settings.scale < 1 else f"{settings.scale:g}"
    return (
        f"{settings.resize} to {settings.width}x{settings.height}{padding} by the {settings.filter} filter, "
        f"{settings.color}, {settings.layout}, scale {scale}, "
        f"mean {numbers(settings.mean)}, std {numbers(settings.std)}"
    )


def task_text(task: Task) -> str:
    if task.kind == RAW:
        return RAW
    decoding = task.decoding
    exceptions = "".join(
        f" (class {index}: {'never' if value > 1 and finds_boxes(task.kind) else f'{value:g}'})"
        for index, value in sorted(decoding.class_thresholds.items())
    )
    boxes = f"; boxes: {_limits_text(decoding.box_limits)}" if decoding.box_limits else ""
    boxes += "".join(
        f"; class {index}: {_limits_text(own)}" for index, own in sorted(decoding.class_box_limits.items())
    )
    nms = f", NMS at {decoding.overlap:g}" if finds_boxes(task.kind) and decoder_of(task.kind).needs_nms else ""
    activation = "" if decoding.activation == "none" else f" by {decoding.activation}"
    limits = f"at most {decoding.max_results}, scoring {decoding.threshold:g} or more"
    return f"{task.kind}{activation}: {limits}{exceptions}{nms}{boxes}"


def _limits_text(limits: BoxLimits) -> str:
    given = limits.model_dump(exclude_defaults=True)
    return ", ".join(name if value is True else f"{name} {value:g}" for name, value in given.items()) or "no limits"


def comparator_text(comparator: Comparator) -> str:
    if comparator.kind in DISTANCES:
        return f"{comparator.title}: {comparator.median:g} at the median, {comparator.limit:g} at worst"
    return f"{comparator.title}: {comparator.limit * 100:g}% may differ"


def variant_text(graph: Graph) -> str:
    ends = [f" {word} {end[0]}.{end[1]}" for word, end in (("from", graph.since), ("before", graph.before)) if end]
    return f"{graph.purpose}, for TensorRT{''.join(ends)}"


def errors_text(status: ModelStatus | None) -> str:
    return ", ".join(f"{title} {error:.2g}" for title, error in status.errors.items()) if status else ""


def forecast_lines(check: CheckView) -> list[str]:
    """Describe each obstacle once, with the platforms that have it. A remedy follows the last obstacle that it is for.

    While the fleet has no TensorRT, those are JetPacks.
    """
    by_jetpack = not any("TensorRT" in forecast.platform for forecast in check.fleet)
    places: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for forecast in (f for f in (*check.fleet, *(check.jetpacks if by_jetpack else ())) if f.parses != YES):
        place = f"{forecast.platform} ({some(forecast.devices, 3)})" if forecast.devices else forecast.platform
        for obstacle in forecast.obstacles[:3]:
            verb = "will not" if forecast.parses == NO and obstacle.certain else "may not"
            places[verb, obstacle.cause, obstacle.remedy].append(place)
    last = {remedy: (verb, cause) for verb, cause, remedy in places}
    return [
        f"It {verb} parse on {_joined(where, check)}: {cause}" + f" {remedy}" * (last[remedy] == (verb, cause))
        for (verb, cause, remedy), where in places.items()
    ]


def _joined(places: list[str], check: CheckView) -> str:
    """Join the names of platforms. A run of JetPack releases is named by its last."""
    every = [forecast.platform for forecast in check.jetpacks]
    jetpacks, others = [place for place in places if place in every], [place for place in places if place not in every]
    if len(jetpacks) > 1 and jetpacks == every[: len(jetpacks)]:
        jetpacks = ["any JetPack" if jetpacks == every else f"{jetpacks[-1]} or older"]
    return "; ".join([*others, *jetpacks])


def accuracy_text(accuracy: AccuracyView | None) -> str:
    if accuracy is None:
        return ""
    figures = accuracy.figures and f"{figures_text(accuracy.figures)} on {counted(accuracy.pictures, 'picture')}."
    return " ".join(filter(None, [figures or "", accuracy.problem]))


def engine_accuracy_text(status: ModelStatus | None, accuracy: AccuracyView | None = None) -> str:
    """Describe a device's own score, beside that of the ONNX file on the same pictures."""
    if not (status and status.accuracy):
        return ""
    text, in_file = figures_text(gated(status.accuracy)), gated(accuracy.part_figures) if accuracy else {}
    return f"{text} (the file: {', '.join(f'{value:.1%}' for value in in_file.values())})" if in_file else text
