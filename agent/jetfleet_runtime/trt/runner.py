"""Running a TensorRT plan."""

from typing import Any, Dict

from jetfleet_client.wire import Tensor, byte_count
from jetfleet_runtime import faults
from jetfleet_runtime.backend import Runner, Tensors
from jetfleet_runtime.casts import cast
from jetfleet_runtime.cuda.base import Buffer, Cuda
from jetfleet_runtime.interface import Interface, choose_profile
from jetfleet_runtime.trt.bindings import Shape, bind
from jetfleet_runtime.trt.release import Release


class TensorRtRunner(Runner):
    def __init__(self, release: Release, cuda: Cuda, plan: bytes, interface: Interface) -> None:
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
        self._output_shapes: Dict[str, Shape] = {}

    def infer(self, inputs: Tensors) -> Tensors:
        bindings, stream = self._bindings, self._cuda.stream
        try:
            bindings.use_profile(choose_profile(self._interface.profiles, inputs), stream)
            self._bind_inputs(inputs)
            self._bind_outputs()
            self._require(bindings.execute(stream), faults.RUN_FAILED, "run the engine")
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

    def close(self) -> None:
        if self._buffers:
            del self._bindings
            for buffer in self._buffers.values():
                buffer.free()
            self._buffers = {}

    def _bind_inputs(self, inputs: Tensors) -> None:
        for name, dtype in self._bindings.inputs.items():
            tensor = cast(name, inputs[name], dtype)
            self._require(self._bindings.set_shape(name, tensor.shape), faults.BAD_INPUT, "take these shapes")
            self._bindings.set_address(name, self._buffers[name].upload(tensor.data))

    def _bind_outputs(self) -> None:
        self._output_shapes.clear()
        for name, dtype in self._bindings.outputs.items():
            try:
                shape = self._bindings.shape(name)
            except ValueError:  # the invalid shape that TensorRT returns has a negative length
                raise self._refusal(faults.BAD_INPUT, "take these shapes together") from None
            if any(size < 0 for size in shape):
                self._bindings.allocate_during_run(name, self._buffers[name], self._output_shapes)
            else:
                self._output_shapes[name] = shape
                self._bindings.set_address(name, self._buffers[name].reserve(byte_count(dtype, shape)))

    def _require(self, succeeded: Any, kind: str, action: str) -> None:
        if not succeeded:
            raise self._refusal(kind, action)

    def _refusal(self, kind: str, action: str) -> faults.Fault:
        return faults.classed("TensorRT cannot {}. {}".format(action, self._release.take_errors()).strip(), kind)
