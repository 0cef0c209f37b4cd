"""Running requests. The first of a kind is checked and bound to its buffers; its repeats only run."""

import sys
import time
from collections import defaultdict
from typing import Any, Callable, DefaultDict, Dict, List, Optional, Tuple

from jetfleet_client import wire
from jetfleet_client.channel import pack
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Runner, Tensors
from jetfleet_runtime.finite import is_finite
from jetfleet_runtime.interface import check_inputs
from jetfleet_runtime.models import Model, Models
from jetfleet_runtime.output_samples import OutputSamples
from jetfleet_runtime.peer import Peer
from jetfleet_runtime.probe import Probed
from jetfleet_runtime.usage import Usage

KEPT_CALLS = 32


class Call:
    """One connection's request to one version, at one set of shapes."""

    def __init__(self, model: Model, runner: Runner, peer: Peer, inputs: Tensors) -> None:
        self.model, self.inputs = model, inputs
        self.outputs: Tensors = {}
        self.reply = b""
        self._runner, self._peer = runner, peer
        self._layout: Optional[wire.Layout] = None
        self.run: Optional[Callable[[], None]] = runner.bind(inputs, self._place)

    def run_and_copy(self) -> None:
        """Run, and copy the outputs, for a runner that cannot write to the shared memory itself."""
        outputs = self._runner.infer(self.inputs)
        layout = wire.layout_of(outputs)
        for name, place in (self.outputs if layout == self._layout else self._place(layout)).items():
            place.data[:] = outputs[name].data

    def _place(self, layout: wire.Layout) -> Tensors:
        self._layout, self.outputs = layout, self._peer.room_for(layout)
        self.reply = pack({"version": self.model.entry["version"], "engine": self.model.entry["engine"]}, layout)
        return self.outputs


class Requests:
    def __init__(self, models: Models, probed: Probed) -> None:
        self.building = False  # latencies are then no measure of a model
        self.output_samples = OutputSamples()
        self.from_applications = 0  # the agent's jobs give way while this rises
        self._models, self._probed, self._crash_marker = models, probed, models.crash_marker
        self._usage: DefaultDict[Tuple[str, int, str], Usage] = defaultdict(Usage)

    def repeat(self, peer: Peer, packet: bytes) -> bool:
        """Run a request that was bound before. Return False if it is unknown, or its version no longer serves."""
        call = peer.calls.get(packet)
        if call is None or call.model.runner is None:
            return False
        self._run(peer, call)
        return True

    def first(self, peer: Peer, packet: bytes, name: str, inputs: Tensors) -> None:
        model, runner = self._models.running(name)
        try:
            check_inputs(model.interface, inputs)
            call = Call(model, runner, peer, inputs)
            if call.run:
                peer.lock_pages(self._probed.working_backend())
        except Exception as error:
            raise self._counted(model, error) from None
        self._run(peer, call)
        if len(peer.calls) >= KEPT_CALLS:
            peer.calls.clear()
        peer.calls[packet] = call

    def drain_usage(self) -> List[Dict[str, Any]]:
        usage, self._usage = self._usage, defaultdict(Usage)
        return [dict(counts.summary(), model=key[0], version=key[1], engine=key[2]) for key, counts in usage.items()]

    def _run(self, peer: Peer, call: Call) -> None:
        model = call.model
        self._crash_marker.enter(model.mark)
        start = time.perf_counter()
        try:
            (call.run or call.run_and_copy)()
        except Exception as error:
            raise self._counted(model, error) from None
        finally:
            self._crash_marker.leave()
        latency_ms = 1e3 * (time.perf_counter() - start)
        peer.send(call.reply, latency_ms)
        # The caller is on its way, and only this process writes to the outputs.
        self.from_applications += not peer.trusted
        output = model.finite.bad_output(call.outputs, model.entry.get("infinite"))
        if output is None:
            model.record.add_answer(None if self.building else latency_ms)
            self._usage[model.identity].add_answer(latency_ms)
        else:
            self._count_not_finite(call, output)
        self.output_samples.offer(model.identity, call.inputs, call.outputs, latency_ms, from_agent=peer.trusted)

    def _count_not_finite(self, call: Call, output: str) -> None:
        model = call.model
        its_own = all(is_finite(tensor, allow_infinity=True) for tensor in call.inputs.values())
        self._usage[model.identity].add_error()
        model.record.add_error(its_own)
        if not model.record.errors & (model.record.errors - 1):  # at powers of two, so that it fills no log
            text = "{}:{} answered NaN or infinity in output {!r}.".format(model.identity[0], model.identity[1], output)
            print(text + ("" if its_own else " Its input held NaN."), file=sys.stderr, flush=True)

    def _counted(self, model: Model, error: Exception) -> faults.Fault:
        fault = faults.as_fault(error, faults.RUN_FAILED)
        self._usage[model.identity].add_error()
        model.record.add_error(its_own=fault.kind != faults.BAD_INPUT)
        if fault.kind == faults.GPU_FAULT:
            self._crash_marker.seal(model.mark)
        return fault
