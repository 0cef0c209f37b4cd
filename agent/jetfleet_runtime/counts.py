"""Count the requests that have ended, and look at their answers."""

import sys
from collections import defaultdict
from typing import Any, DefaultDict, Dict, List, Optional, Sequence, Tuple

from jetfleet_client import wire
from jetfleet_runtime import faults
from jetfleet_runtime.calls import Call
from jetfleet_runtime.finite import is_finite
from jetfleet_runtime.models import Model
from jetfleet_runtime.output_samples import OutputSamples
from jetfleet_runtime.usage import Usage


class Counts:
    def __init__(self) -> None:
        self.building = False  # latencies are then no measure of a model
        self.output_samples = OutputSamples()
        self.from_applications = 0  # the agent's jobs give way while this rises
        self._usage: DefaultDict[Tuple[str, int, str], Usage] = defaultdict(Usage)

    def drain_usage(self) -> List[Dict[str, Any]]:
        usage, self._usage = self._usage, defaultdict(Usage)
        return [dict(counts.summary(), model=key[0], version=key[1], engine=key[2]) for key, counts in usage.items()]

    def add_answer(self, call: Call, around_ms: Sequence[float], thumbnail: Optional[bytes]) -> None:
        """The caller may already have its answer. Only this process writes to the outputs."""
        assert call.runner
        model, outputs, usage = call.model, call.bound[call.runner].outputs, self._usage[call.model.identity]
        self.from_applications += not call.peer.trusted
        output = model.finite.bad_output(outputs, model.entry.get("infinite"))
        if output is None:
            model.record.add_answer(None if self.building else call.latency_ms)
            usage.add_answer(call.latency_ms)
        else:
            self._count_not_finite(call, output)
        if around_ms:
            usage.around.add(*around_ms)
            model.record.around.add(*around_ms)
        inputs = call.picture.inputs if call.picture else call.inputs
        self.output_samples.offer(
            model.identity, inputs, outputs, call.latency_ms, call.peer.trusted, call.notes, thumbnail
        )

    def add_error(self, model: Model, fault: faults.Fault) -> None:
        self._usage[model.identity].add_error()
        model.record.add_error(its_own=fault.kind != faults.BAD_INPUT)

    def _count_not_finite(self, call: Call, output: str) -> None:
        model = call.model
        its_own = all(is_finite(tensor, allow_infinity=True) for tensor in call.inputs.values())
        self._usage[model.identity].add_error()
        model.record.add_error(its_own)
        if not model.record.errors & (model.record.errors - 1):  # at powers of two, so that it fills no log
            name = call.notes["table"].output if output == wire.CANDIDATES else output
            text = "{}:{} answered NaN or infinity in output {!r}.".format(model.identity[0], model.identity[1], name)
            print(text + ("" if its_own else " Its input held NaN."), file=sys.stderr, flush=True)
