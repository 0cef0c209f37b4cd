"""An execution context addressed by tensor name, over either of TensorRT's two APIs."""

from abc import ABC, abstractmethod
from typing import Any, Dict, List, Optional, Tuple

from jetfleet_runtime.cuda.base import Buffer
from jetfleet_runtime.faults import UNLOADABLE, Fault
from jetfleet_runtime.trt.release import Release, subclass_instance

Shape = Tuple[int, ...]


class Bindings(ABC):
    """`inputs` and `outputs` map names to the engine's types. Methods return False where TensorRT refuses."""

    def __init__(self, engine: Any, context: Any) -> None:
        self.inputs: Dict[str, str] = {}
        self.outputs: Dict[str, str] = {}
        self._engine, self._context = engine, context
        self._profile = 0

    def use_profile(self, profile: int, stream: int) -> None:
        if profile != self._profile:
            self._context.set_optimization_profile_async(profile, stream)
            self._profile = profile

    @abstractmethod
    def set_shape(self, name: str, shape: Shape) -> bool: ...

    @abstractmethod
    def shape(self, name: str) -> Shape: ...

    @abstractmethod
    def set_address(self, name: str, address: int) -> None: ...

    @abstractmethod
    def execute(self, stream: int) -> bool: ...

    def allocate_during_run(self, name: str, buffer: Buffer, shapes: Dict[str, Shape]) -> None:
        """Let TensorRT allocate an output whose size depends on the data.

        Its shape is put in `shapes` as the engine runs.
        """
        raise Fault(UNLOADABLE, "The size of output {!r} depends on the data, which needs TensorRT 8.5.".format(name))


class TensorBindings(Bindings):
    """TensorRT 8.5 and later."""

    def __init__(self, release: Release, engine: Any, context: Any) -> None:
        super().__init__(engine, context)
        self._trt = release.trt
        self._allocators: Dict[str, Any] = {}
        for name in (engine.get_tensor_name(index) for index in range(engine.num_io_tensors)):
            side = self.inputs if engine.get_tensor_mode(name) == self._trt.TensorIOMode.INPUT else self.outputs
            side[name] = release.dtype_name(name, engine.get_tensor_dtype(name))

    def set_shape(self, name: str, shape: Shape) -> bool:
        return bool(self._context.set_input_shape(name, shape))

    def shape(self, name: str) -> Shape:
        return tuple(self._context.get_tensor_shape(name))

    def set_address(self, name: str, address: int) -> None:
        self._context.set_tensor_address(name, address)

    def execute(self, stream: int) -> bool:
        return bool(self._context.execute_async_v3(stream))

    def allocate_during_run(self, name: str, buffer: Buffer, shapes: Dict[str, Shape]) -> None:
        if name in self._allocators:
            return

        def reallocate_output(_self: Any, _name: str, _memory: Optional[int], size: int, _alignment: int) -> int:
            return buffer.reserve(size)

        def reallocate_output_async(_self: Any, _name: str, _memory: Optional[int], size: int, *_: Any) -> int:
            return buffer.reserve(size)

        def notify_shape(_self: Any, _name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

        methods = (reallocate_output, reallocate_output_async, notify_shape)
        self._allocators[name] = subclass_instance(self._trt.IOutputAllocator, *methods)
        self._context.set_output_allocator(name, self._allocators[name])


class IndexBindings(Bindings):
    """TensorRT 8.0 to 8.4, where each profile has its own run of binding indices."""

    def __init__(self, release: Release, engine: Any, context: Any) -> None:
        super().__init__(engine, context)
        self._addresses: List[int] = [0] * engine.num_bindings
        count = engine.num_bindings // engine.num_optimization_profiles
        self._indices = {engine.get_binding_name(index): index for index in range(count)}
        for name, index in self._indices.items():
            side = self.inputs if engine.binding_is_input(index) else self.outputs
            side[name] = release.dtype_name(name, engine.get_binding_dtype(index))

    def set_shape(self, name: str, shape: Shape) -> bool:
        fixed = -1 not in tuple(self._engine.get_binding_shape(self._index(name)))
        return fixed or bool(self._context.set_binding_shape(self._index(name), shape))

    def shape(self, name: str) -> Shape:
        return tuple(self._context.get_binding_shape(self._index(name)))

    def set_address(self, name: str, address: int) -> None:
        self._addresses[self._index(name)] = address

    def execute(self, stream: int) -> bool:
        return bool(self._context.execute_async_v2(self._addresses, stream))

    def _index(self, name: str) -> int:
        return self._profile * len(self._indices) + self._indices[name]


def bind(release: Release, engine: Any, context: Any) -> Bindings:
    return (TensorBindings if hasattr(engine, "num_io_tensors") else IndexBindings)(release, engine, context)
