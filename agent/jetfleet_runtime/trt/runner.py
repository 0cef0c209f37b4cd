"""Running a TensorRT plan."""

import struct
import sys
from functools import partial
from typing import Any, Dict, Optional, Tuple

from jetfleet_client.vision.geometry import filling
from jetfleet_client.wire import Tensor, byte_count
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Bound, Picture, Place, Runner, Tensors
from jetfleet_runtime.casts import CODES, cast
from jetfleet_runtime.cuda.base import Buffer, Cuda
from jetfleet_runtime.cuda.graphs import Graph, capture
from jetfleet_runtime.cuda.kernels import TYPES, Kernels, describe
from jetfleet_runtime.interface import Interface, choose_profile
from jetfleet_runtime.trt.bindings import Shape, bind
from jetfleet_runtime.trt.direct import Direct
from jetfleet_runtime.trt.release import Release

# A graph holds for one set of shapes, and capturing costs several runs. So once shapes have changed, they must settle.
RUNS_BEFORE_FIRST_GRAPH = 1
RUNS_BEFORE_LATER_GRAPHS = 16


class TensorRtRunner(Runner):
    def __init__(self, release: Release, cuda: Cuda, plan: bytes, interface: Interface) -> None:
        """`cuda` is this runner's own stream."""
        self._release, self.cuda, self._interface = release, cuda, interface
        release.take_errors()
        self._runtime = release.trt.Runtime(release.logger)  # must outlive the engine
        if interface.dla_core is not None:
            self._runtime.DLA_core = interface.dla_core
        engine = self._runtime.deserialize_cuda_engine(plan)
        self._require(engine is not None, faults.UNLOADABLE, "load the plan")
        context = engine.create_execution_context()
        self._require(context is not None, faults.UNLOADABLE, "make an execution context")
        scratch = (
            engine.device_memory_size_v2 if hasattr(engine, "device_memory_size_v2") else engine.device_memory_size
        )
        self._engine_bytes = len(plan) + int(scratch)
        self._bindings = bind(release, engine, context)
        self.input_types, self.output_types = self._bindings.inputs, self._bindings.outputs
        self.buffers = {name: Buffer(cuda) for name in (*self.input_types, *self.output_types)}
        self._kernels: Optional[Kernels] = None
        self._shapes: Optional[Tuple[Shape, ...]] = None
        self.output_shapes: Dict[str, Shape] = {}
        self._sized_by_data = self._masks_filled = False
        self._graphs: Dict[bool, Graph] = {}  # by whether the kernels are in it
        self._may_capture, self._runs_until_graph = interface.dla_core is None, RUNS_BEFORE_FIRST_GRAPH

    @property
    def kernels(self) -> Kernels:
        if self._kernels is None:
            self._kernels = Kernels(self.cuda)
        return self._kernels

    def takes_frames(self, input_name: str) -> bool:
        return self.input_types.get(input_name) in TYPES

    def copy_bytes(self) -> Optional[int]:
        if self._interface.dla_core is not None:  # a DLA core runs one request at a time
            return None
        return self._engine_bytes + sum(buffer.capacity for buffer in self._all_buffers())

    def infer(self, inputs: Tensors, picture: Optional[Picture] = None) -> Tensors:
        self.cuda.enter()
        try:
            self.select(picture.inputs if picture else inputs)
            if picture:
                name, frame = picture.input, inputs[picture.input]
                self.kernels.frame.upload(frame.data)
                self.kernels.send_job(
                    describe(picture, frame, self.input_types[name]), self.buffers[name].device.address
                )
            for name, dtype in () if picture else self.input_types.items():
                self.buffers[name].upload(cast(name, inputs[name], dtype).data)
            self.launch(picture)
            views = {
                name: self.buffers[name].download(byte_count(dtype, self.output_shapes[name]))
                for name, dtype in self.output_types.items()
            }
        finally:
            self.cuda.synchronize()  # after a failure too, or a copy could still be reading a buffer
        outputs = {}
        for spec in self._interface.outputs:
            name = spec["name"]
            raw = Tensor(self.output_types[name], self.output_shapes[name], bytes(views[name]))
            outputs[name] = cast(name, raw, spec["dtype"])
        return outputs

    def bind(self, inputs: Tensors, place: Place, picture: Optional[Picture]) -> Bound:
        self.cuda.enter()
        self.select(picture.inputs if picture else inputs)
        layout = [(s["name"], s["dtype"], self.output_shapes.get(s["name"], ())) for s in self._interface.outputs]
        narrowed = any(self.output_types[name] != dtype for name, dtype, _ in layout)
        narrowed |= not picture and any(inputs[name].dtype != dtype for name, dtype in self.input_types.items())
        if self._sized_by_data or narrowed:
            return Bound(self, inputs, place, picture)
        return Direct(self, inputs, place, picture, layout)

    def close(self) -> None:
        if self.buffers:
            self.cuda.enter()
            self._drop_graphs()
            del self._bindings
            for buffer in self._all_buffers():
                buffer.free()
            self.buffers, self._kernels = {}, None
            self.cuda.close()

    def shapes_of(self, inputs: Tensors) -> Tuple[Shape, ...]:
        return tuple(tuple(inputs[name].shape) for name in self.input_types)

    def has_graph(self, shapes: Tuple[Shape, ...], picture: Optional[Picture]) -> bool:
        return shapes == self._shapes and (picture is not None) in self._graphs

    def select(self, inputs: Tensors) -> None:
        """Set the context and the buffers up for these shapes, unless they are."""
        bindings, shapes = self._bindings, self.shapes_of(inputs)
        if shapes == self._shapes:
            return
        if self._shapes is not None:
            self._drop_graphs()
            self._runs_until_graph = RUNS_BEFORE_LATER_GRAPHS
        self._shapes, self._masks_filled = None, False
        bindings.use_profile(choose_profile(self._interface.profiles, inputs), self.cuda.stream)
        for (name, dtype), shape in zip(bindings.inputs.items(), shapes):
            self._require(bindings.set_shape(name, shape), faults.BAD_INPUT, "take these shapes")
            bindings.set_address(name, self.buffers[name].reserve(byte_count(dtype, shape)))
        for name, dtype in bindings.outputs.items():
            try:
                shape = bindings.shape(name)
            except ValueError:  # the invalid shape that TensorRT returns has a negative length
                raise self._refusal(faults.BAD_INPUT, "take these shapes together") from None
            if any(size < 0 for size in shape):
                bindings.allocate_during_run(name, self.buffers[name], self.output_shapes)
                self._sized_by_data = True
            else:
                self.output_shapes[name] = shape
                bindings.set_address(name, self.buffers[name].reserve(byte_count(dtype, shape)))
        self._shapes = None if self._sized_by_data else shapes

    def launch(self, picture: Optional[Picture]) -> None:
        """Enqueue the engine, and for a picture the kernels around it."""
        if picture and not self._masks_filled:
            self._fill_masks(picture)
        self._masks_filled = with_kernels = picture is not None
        if with_kernels in self._graphs:
            self._graphs[with_kernels].launch()
            return
        self._runs_until_graph -= 1
        if self._runs_until_graph < 0 and self._may_capture and not self._sized_by_data:
            graph = capture(self.cuda.stream, partial(self._enqueue, picture))
            if graph:
                self._graphs[with_kernels], self.uses_graph = graph, True
                graph.launch()
                return
            self._may_capture = False  # as with loops, conditions and some plugins
            print("This engine runs without a CUDA graph. " + self._release.take_errors(), file=sys.stderr)
            if self._enqueue(picture):  # if not, it may only have met the error that the capture left behind
                return
        self._require(self._enqueue(picture), faults.RUN_FAILED, "run the engine")

    def _enqueue(self, picture: Optional[Picture]) -> bool:
        if picture:
            self.kernels.prepare_frame(picture)
        enqueued = self._bindings.execute(self.cuda.stream)
        if picture:
            self.kernels.pick_candidates()
        return enqueued

    def _fill_masks(self, picture: Picture) -> None:
        for name, dtype in self.input_types.items():
            if name != picture.input:
                values = filling(picture.inputs[name].shape, picture.preprocessing)
                packed = struct.pack("=" + CODES[dtype] * len(values), *values)
                self.buffers[name].upload(packed * (byte_count("uint8", picture.inputs[name].shape) // len(values)))

    def _all_buffers(self) -> Tuple[Buffer, ...]:
        return (*self.buffers.values(), *(self._kernels.buffers if self._kernels else ()))

    def _drop_graphs(self) -> None:
        while self._graphs:
            self._graphs.popitem()[1].free()
        self.uses_graph = False

    def _require(self, succeeded: Any, kind: str, action: str) -> None:
        if not succeeded:
            raise self._refusal(kind, action)

    def _refusal(self, kind: str, action: str) -> faults.Fault:
        return faults.classed("TensorRT cannot {}. {}".format(action, self._release.take_errors()).strip(), kind)
