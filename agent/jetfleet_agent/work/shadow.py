"""Run a version on samples of the active version's requests, and count how often the two agree."""

import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from jetfleet_agent.answers.records import found_in
from jetfleet_agent.answers.request_samples import RequestSamples, Sample
from jetfleet_agent.runtime.engine_process import EngineProcess, Refused
from jetfleet_client import InferenceError
from jetfleet_client.vision.decoder import Found, OutputMismatch
from jetfleet_client.vision.tasks import RAW
from jetfleet_protocol.manifest import Manifest
from jetfleet_protocol.quality import MAX_CLASS_CHARS, MAX_SHADOW_CLASSES, ShadowReport
from jetfleet_protocol.scoring.accuracy import predict
from jetfleet_protocol.scoring.agreement import Agreement, Side

POLL_S = 0.1
LEAST_INTERVAL_S = 0.4
REST_FACTOR = 9  # so that a shadow takes at most a tenth of the time, and the median request never meets it
KEPT_LATENCIES = 256
NO_ANSWER = "(no answer)"


class Version(NamedTuple):
    manifest: Manifest
    labels: Sequence[str]


def compare(sample: Sample, active: Version, shadow: Version, process: EngineProcess) -> Agreement:
    """A request that only the active version can answer is a disagreement, and one that it could not is left out."""
    agreement, threshold = Agreement(), sample.asked.threshold
    tasks = [each.manifest.task.plain().with_threshold(threshold) for each in (active, shadow)]
    as_tensors = sample.frame is None and RAW in (tasks[0].kind, tasks[1].kind)
    try:
        ours = [] if as_tensors else found_in(active.manifest, sample.outputs, sample.asked)
    except InferenceError:
        return agreement
    with suppress(Refused, InferenceError, OutputMismatch):
        theirs: list[Found] = []
        if as_tensors:
            if not any(np.isnan(output).any() for output in sample.outputs.values()):
                agreement.add_tensors(sample.outputs, process.infer(sample.inputs))
            return agreement
        if sample.frame is None:
            theirs = found_in(shadow.manifest, process.infer(sample.inputs), sample.asked)
        elif tasks[1].kind != RAW and tasks[1].preprocessing:
            theirs = [predict(shadow.manifest, tasks[1], *sample.frame, process.infer)]
        if theirs:
            for one, other in zip(ours, theirs, strict=False):
                agreement.add_predictions(
                    Side(one, active.labels, tasks[0].decoding), Side(other, shadow.labels, tasks[1].decoding)
                )
            return agreement
    agreement.add(NO_ANSWER, 0, max(1, sum(len(found.scores) for found in ours)))
    return agreement


def shadow_reports(
    report: ShadowReport,
    samples: RequestSamples,
    active: Version,
    shadow: Version,
    process: EngineProcess,
    on_disagreement: Callable[[Sample], None] = lambda sample: None,
    in_force: Callable[[Manifest], Manifest] = lambda manifest: manifest,
) -> Iterator[ShadowReport]:
    """Go on from this report, and yield it anew several times a second, for ever."""
    started, due = time.monotonic() - report.seconds, 0.0
    latencies = deque[tuple[float, float]](maxlen=KEPT_LATENCIES)
    while True:
        process.require_running()
        if (began := time.monotonic()) >= due and (sample := samples.take(active.manifest)):
            process.latency_ms = 0
            ours, theirs = (each._replace(manifest=in_force(each.manifest)) for each in (active, shadow))
            agreement = compare(sample, ours, theirs, process)
            latencies.extend([(sample.latency_ms, process.latency_ms)] * bool(process.latency_ms))
            report = _with(report, agreement, latencies)
            if agreement.agreed.total() < agreement.compared.total():
                on_disagreement(sample)
            due = time.monotonic() + max(LEAST_INTERVAL_S, REST_FACTOR * (time.monotonic() - began))
        yield report.model_copy(update={"seconds": round(time.monotonic() - started, 1)})
        time.sleep(POLL_S)


def _with(report: ShadowReport, agreement: Agreement, latencies: Sequence[tuple[float, float]]) -> ShadowReport:
    classes = dict(report.classes)
    for name, compared in agreement.compared.items():
        before = classes.get(key := name[:MAX_CLASS_CHARS], (0, 0))
        classes[key] = before[0] + agreement.agreed[name], before[1] + compared
    commonest = Counter({name: int(compared) for name, (_, compared) in classes.items()}).most_common(
        MAX_SHADOW_CLASSES
    )
    medians = [round(statistics.median(side), 3) for side in zip(*latencies, strict=True)]
    sums = {
        "frames": report.frames + bool(agreement.compared),
        "agreed": report.agreed + agreement.agreed.total(),
        "compared": report.compared + agreement.compared.total(),
        "classes": {name: classes[name] for name, _ in commonest},
    }
    return report.model_copy(update=sums | dict(zip(("active_ms", "shadow_ms"), medians, strict=False)))
