"""Running a TensorRT plan."""

import sys
from typing import Any, Callable, Dict, Optional, Tuple

from jetfleet_client.wire import Tensor, byte_count
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Place, Runner, Tensors
from jetfleet_runtime.casts import cast
from jetfleet_runtime.cuda.base import Buffer, Cuda
from jetfleet_runtime.cuda.graphs import Graph, capture
from jetfleet_runtime.interface import Interface, choose_profile
from jetfleet_runtime.trt.bindings import Shape, bind
from jetfleet_runtime.trt.release import Release

# A graph holds for one set of shapes, and capturing costs several runs. So once shapes have changed, they must settle.
RUNS_BEFORE_FIRST_GRAPH = 1
RUNS_BEFORE_LATER_GRAPHS = 16


class TensorRtRunner(Runner):
    def __init__(self, release: Release, cuda: Cuda, plan: bytes, interface: Interface) -> None:
        """`cuda` is this runner's own stream."""
        self._release, self._cuda, self._interface = release, cuda, interface
        release.take_errors()
        self._runtime = release.trt.Runtime(release.logger)  # must outlive the engine
        if interface.dla_core is not None:
            self._runtime.DLA_core = interface.dla_core
        engine = self._runtime.deserialize_cuda_engine(plan)
        self._require(engine is not None, faults.UNLOADABLE, "load the plan")
        context = engine.create_execution_context()
        self._require(context is not None, faults.UNLOADABLE, "make an execution context")
        self._bindings = bind(release, engine, context)
        self._buffers = {name: Buffer(cuda) for name in (*self._bindings.inputs, *self._bindings.outputs)}
        self._shapes: Optional[Tuple[Shape, ...]] = None
        self._output_shapes: Dict[str, Shape] = {}
        self._sized_by_data = False
        self._graph: Optional[Graph] = None
        self._may_capture, self._runs_until_graph = interface.dla_core is None, RUNS_BEFORE_FIRST_GRAPH

    def infer(self, inputs: Tensors) -> Tensors:
        bindings = self._bindings
        self._cuda.enter()
        try:
            self._select(self._shapes_of(inputs), inputs)
            for name, dtype in bindings.inputs.items():
                self._buffers[name].upload(cast(name, inputs[name], dtype).data)
            self._launch()
            views = {
                name: self._buffers[name].download(byte_count(dtype, self._output_shapes[name]))
                for name, dtype in bindings.outputs.items()
            }
        finally:
            self._cuda.synchronize()  # after a failure too, or a copy could still be reading a buffer
        outputs = {}
        for spec in self._interface.outputs:
            name = spec["name"]
            raw = Tensor(bindings.outputs[name], self._output_shapes[name], bytes(views[name]))
            outputs[name] = cast(name, raw, spec["dtype"])
        return outputs

    def bind(self, inputs: Tensors, place: Place) -> Optional[Callable[[], None]]:
        bindings, cuda, shapes = self._bindings, self._cuda, self._shapes_of(inputs)
        cuda.enter()
        self._select(shapes, inputs)
        layout = [(s["name"], s["dtype"], self._output_shapes.get(s["name"], ())) for s in self._interface.outputs]
        narrowed = any(bindings.outputs[name] != dtype for name, dtype, _ in layout)
        if self._sized_by_data or narrowed or any(inputs[name].dtype != t for name, t in bindings.inputs.items()):
            return None
        outputs = place(layout)
        uploads, downloads = (
            [(self._buffers[n], cuda.borrow(side[n].data), len(side[n].data)) for n in names if len(side[n].data)]
            for side, names in ((inputs, bindings.inputs), (outputs, bindings.outputs))
        )

        def run() -> None:
            try:
                if shapes != self._shapes:
                    self._select(shapes, inputs)
                for buffer, host, size in uploads:
                    cuda.upload(buffer.device, host, size)
                self._launch()
                for buffer, host, size in downloads:
                    cuda.download(host, buffer.device, size)
            finally:
                cuda.synchronize()

        return run

    def close(self) -> None:
        if self._buffers:
            self._cuda.enter()
            self._drop_graph()
            del self._bindings
            for buffer in self._buffers.values():
                buffer.free()
            self._buffers = {}
            self._cuda.close()

    def _shapes_of(self, inputs: Tensors) -> Tuple[Shape, ...]:
        return tuple(tuple(inputs[name].shape) for name in self._bindings.inputs)

    def _select(self, shapes: Tuple[Shape, ...], inputs: Tensors) -> None:
        """Set the context and the buffers up for these shapes, unless they are."""
        if shapes == self._shapes:
            return
        bindings = self._bindings
        if self._shapes is not None:
            self._drop_graph()
            self._runs_until_graph = RUNS_BEFORE_LATER_GRAPHS
        self._shapes = None
        bindings.use_profile(choose_profile(self._interface.profiles, inputs), self._cuda.stream)
        for (name, dtype), shape in zip(bindings.inputs.items(), shapes):
            self._require(bindings.set_shape(name, shape), faults.BAD_INPUT, "take these shapes")
            bindings.set_address(name, self._buffers[name].reserve(byte_count(dtype, shape)))
        for name, dtype in bindings.outputs.items():
            try:
                shape = bindings.shape(name)
            except ValueError:  # the invalid shape that TensorRT returns has a negative length
                raise self._refusal(faults.BAD_INPUT, "take these shapes together") from None
            if any(size < 0 for size in shape):
                bindings.allocate_during_run(name, self._buffers[name], self._output_shapes)
                self._sized_by_data = True
            else:
                self._output_shapes[name] = shape
                bindings.set_address(name, self._buffers[name].reserve(byte_count(dtype, shape)))
        self._shapes = None if self._sized_by_data else shapes

    def _launch(self) -> None:
        if self._graph:
            self._graph.launch()
            return
        self._runs_until_graph -= 1
        if self._runs_until_graph < 0 and self._may_capture and not self._sized_by_data:
            self._graph = capture(self._cuda.stream, self._execute)
            if self._graph:
                self.uses_graph = True
                self._graph.launch()
                return
            self._may_capture = False  # as with loops, conditions and some plugins
            print("This engine runs without a CUDA graph. " + self._release.take_errors(), file=sys.stderr)
            if self._execute():  # if not, it may only have met the error that the capture left behind
                return
        self._require(self._execute(), faults.RUN_FAILED, "run the engine")

    def _execute(self) -> bool:
        return self._bindings.execute(self._cuda.stream)

    def _drop_graph(self) -> None:
        if self._graph:
            self._graph.free()
        self._graph, self.uses_graph = None, False

    def _require(self, succeeded: Any, kind: str, action: str) -> None:
        if not succeeded:
            raise self._refusal(kind, action)

    def _refusal(self, kind: str, action: str) -> faults.Fault:
        return faults.classed("TensorRT cannot {}. {}".format(action, self._release.take_errors()).strip(), kind)
