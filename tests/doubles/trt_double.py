"""A stand-in for the TensorRT releases that cannot run here. ONNX Runtime does its arithmetic.

`become` removes every name that a release lacks, so a call that the real one would not know fails here too.
That shows that the right calls are made. It does not show that an engine runs.
"""

import ctypes
import enum
import json
import os
import signal
import time
import weakref

import numpy as np
import onnxruntime
from old_parsers import refusal_before_8_4

with open(os.path.join(os.path.dirname(__file__), "tensorrt_names.json")) as names_file:
    NAMES = json.load(names_file)

ONNX_TYPES = {"float": "float32", "double": "float32", "float16": "float16", "int64": "int64", "int32": "int32"}
TYPE_NAMES = {
    "float32": "FLOAT",
    "float16": "HALF",
    "int64": "INT64",
    "int32": "INT32",
    "uint8": "UINT8",
    "bool": "BOOL",
}
ILLEGAL_ADDRESS = 700
trt = {}


def misbehaves(how):
    """kill, segfault, hang, noisy, busy, overflow, unloadable, load_segfault, load_terminated; or a fault on 13."""
    try:
        with open(os.path.join(trt["root"], "misbehave")) as file:
            return file.read() == how
    except FileNotFoundError:
        return False


def before(*version):
    return tuple(map(int, trt["__version__"].split(".")[:2])) < version


class Strict:
    def __setattr__(self, name, value):
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError("{} has no attribute {!r}".format(type(self).__name__, name))
        object.__setattr__(self, name, value)


class Tensor:
    is_shape_tensor = False

    def __init__(self, value):
        kind = value.type[len("tensor(") : -1]
        self.name, self.onnx_dtype = value.name, {"float": "float32", "double": "float64"}.get(kind, kind)
        self.numpy = "int32" if kind == "int64" and before(10) else ONNX_TYPES.get(kind, kind)
        self.dtype = trt["DataType"][TYPE_NAMES[self.numpy]]
        self.shape = tuple(size if isinstance(size, int) else -1 for size in value.shape)


SEVERITY = enum.IntEnum("Severity", "INTERNAL_ERROR ERROR WARNING INFO VERBOSE", start=0)


class ILogger:
    Severity = SEVERITY


class Logger(ILogger):
    Severity = SEVERITY


class IOutputAllocator:
    pass


class IProgressMonitor:
    pass


class IInt8EntropyCalibrator:
    pass


class IInt8EntropyCalibrator2:
    pass


class IInt8MinMaxCalibrator:
    pass


class ITimingCache(Strict):
    def serialize(self):
        return self._content + b"timing "


class IOptimizationProfile(Strict):
    def set_shape(self, name, smallest, usual, largest):
        self._ranges[name] = (smallest, largest)


class ILayer(Strict):
    """One for each of the model's outputs."""

    num_outputs, precision, _pinned = 1, None, False
    name = property(lambda self: self._output.name)

    def __init__(self, output):
        self._output = output

    def get_output(self, index):
        return self._output

    def set_output_type(self, index, dtype):
        self._pinned = dtype == self.precision


class INetworkDefinition(Strict):
    num_layers = property(lambda self: len(self._layers))

    def get_layer(self, index):
        return self._layers[index]

    @property
    def num_inputs(self):
        return len(self._inputs)

    def get_input(self, index):
        return self._inputs[index]


class ParserError(Strict):
    def desc(self):
        return self._text

    def node(self):
        return 1

    def node_name(self):
        return "odd_one"

    def node_operator(self):
        return "Frobnicate"


class OnnxParser(Strict):
    num_errors = 1

    def __init__(self, network, logger):
        self._network, self._logger = network, logger

    def parse_from_file(self, path):
        assert self._network._explicit_batch or not before(10), "only supports an explicit batch dimension"
        with open(path, "rb") as file:
            self._network._onnx = file.read()
        if b"Frobnicate" in self._network._onnx:
            self._logger.log(SEVERITY.ERROR, 'While parsing node number 1 [Frobnicate -> "y"]:')
            self._error = 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'
            return False
        self._error = before(8, 4) and refusal_before_8_4(self._network._onnx)
        if misbehaves("refuse_rewritten") and path.endswith(".rewritten.onnx"):
            self._error = "Assertion failed."
        if self._error:
            return False
        parsed = session(self._network._onnx)
        self._network._inputs = [Tensor(value) for value in parsed.get_inputs()]
        self._network._layers = [ILayer(Tensor(value)) for value in parsed.get_outputs()]
        return True

    def get_error(self, index):
        error = ParserError()
        error._text = self._error
        return error


class IBuilderConfig(Strict):
    max_workspace_size = progress_monitor = int8_calibrator = default_device_type = DLA_core = None

    def __init__(self):
        self._flags, self._profiles, self._pools, self._cache = [], [], {}, None
        self._tactics = sum(1 << source for source in trt["TacticSource"])

    def set_flag(self, flag):
        self._flags.append(flag.name)

    def set_memory_pool_limit(self, pool, size):
        if pool.name != "TACTIC_DRAM" or not size & (size - 1):
            self._pools[pool.name] = size

    def get_tactic_sources(self):
        return self._tactics

    def set_tactic_sources(self, mask):
        self._tactics = mask

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._ranges)
        return len(self._profiles) - 1

    def set_calibration_profile(self, profile):
        assert all(smallest == largest for smallest, largest in profile._ranges.values())

    def create_timing_cache(self, content):
        cache = ITimingCache()
        cache._content = content
        return cache

    def set_timing_cache(self, cache, ignore_mismatch):
        self._cache = cache
        return not cache._content or cache._content.startswith(b"timing")

    def get_timing_cache(self):
        return self._cache


class Builder(Strict):
    platform_has_fast_fp16 = platform_has_fast_int8 = True
    num_DLA_cores = 1

    def __init__(self, logger):
        self._logger = logger

    def create_network(self, flags):
        network = INetworkDefinition()
        chosen = [flag.name for flag in trt["NetworkDefinitionCreationFlag"] if flags >> flag & 1]
        assert set(chosen) <= {"EXPLICIT_BATCH"}, chosen
        network._explicit_batch = bool(chosen)
        return network

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        profile = IOptimizationProfile()
        profile._ranges = {}
        return profile

    def build_serialized_network(self, network, config):
        monitor, calibrator = (getattr(config, name, None) for name in ("progress_monitor", "int8_calibrator"))
        if monitor:
            monitor.phase_start("Building engine", None, 2)
            for step in range(2):
                for inner in ("Computing profile costs", "Timing graph nodes"):
                    monitor.phase_start(inner, "Building engine", 5)
                    assert all(monitor.step_complete(inner, number) for number in range(5))
                    monitor.phase_finish(inner)
                assert monitor.step_complete("Building engine", step)
            monitor.phase_finish("Building engine")
        batches = 0
        if calibrator:
            while not calibrator.read_calibration_cache() and calibrator.get_batch([t.name for t in network._inputs]):
                batches += calibrator.get_batch_size()
        self._misbehave()
        if misbehaves("starved") or misbehaves("nvmap") or misbehaves("no_kernel"):
            self._logger.log(SEVERITY.ERROR, "Could not find any implementation for node Conv_0.")
            return None
        header = {
            "version": trt["__version__"],
            "flags": config._flags,
            "workspace": config._pools.get("WORKSPACE") or getattr(config, "max_workspace_size", None),
            "tactic_dram": config._pools.get("TACTIC_DRAM"),
            "tactics": [source.name for source in trt["TacticSource"] if config._tactics >> source & 1],
            "profiles": config._profiles,
            "dla_core": config.DLA_core,
            "calibrator": calibrator and type(calibrator).__name__,
            "batches": batches,
            "fault": next(
                filter(misbehaves, ("crash_on_13", "hang_on_13", "slow_on_13", "fail_on_13", "wait_on_13")), None
            ),
            "pinned": [layer.name for layer in network._layers if layer._pinned],
            "timings": config._cache._content.decode(),
        }
        return json.dumps(header).encode() + b"\n" + network._onnx

    def _misbehave(self):
        for how, number in (("kill", signal.SIGKILL), ("segfault", signal.SIGSEGV)):
            if misbehaves(how):
                os.kill(os.getpid(), number)
        while misbehaves("hang"):
            time.sleep(0.05)
        if misbehaves("starved"):
            self._logger.log(SEVERITY.WARNING, "Skipping tactic 3 due to insuficient memory on requested size of 538")
        if misbehaves("nvmap"):
            os.write(2, b"NvMapMemAllocInternalTagged: 1075072515 error 12\n")
        for tactic in range(5000 if misbehaves("noisy") else 0):
            self._logger.log(SEVERITY.ERROR, "Device memory is insufficient to use tactic {:x}.".format(tactic))


class Runtime(Strict):
    DLA_core = None

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        assert trt["plugins_registered"]
        if misbehaves("load_segfault"):
            os.kill(os.getpid(), signal.SIGSEGV)
        if misbehaves("load_terminated"):
            os.kill(os.getpid(), signal.SIGTERM)
        header, _, model = plan.partition(b"\n")
        header = json.loads(header.decode())
        if header["version"] != trt["__version__"] or misbehaves("unloadable"):
            self._logger.log(SEVERITY.ERROR, "The engine plan file is not compatible with this version.")
            return None
        assert header["dla_core"] == self.DLA_core
        engine = ICudaEngine(header["profiles"], session(model))
        engine._fault = header["fault"]
        engine._overflows = misbehaves("overflow") and "FP16" in header["flags"]
        engine._lossy = misbehaves("lossy") and "FP16" in header["flags"]
        return engine


class ICudaEngine(Strict):
    def __init__(self, profiles, session):
        self._profiles, self._session = profiles or [{}], session
        self._inputs = [Tensor(value) for value in session.get_inputs()]
        # Not the ONNX model's order, so that binding by position would show.
        self._tensors = [Tensor(value) for value in session.get_outputs()][::-1] + self._inputs[::-1]
        self._named = {tensor.name: tensor for tensor in self._tensors}

    device_memory_size = device_memory_size_v2 = 1 << 20
    num_io_tensors = property(lambda self: len(self._tensors))
    num_optimization_profiles = property(lambda self: len(self._profiles))
    num_bindings = property(lambda self: len(self._tensors) * len(self._profiles))

    def _bound(self, index):
        return self._tensors[index % len(self._tensors)]

    def get_tensor_name(self, index):
        return self._tensors[index].name

    def get_tensor_mode(self, name):
        return trt["TensorIOMode"]["INPUT" if self._named[name] in self._inputs else "OUTPUT"]

    def get_tensor_dtype(self, name):
        return self._named[name].dtype

    def get_binding_name(self, index):
        return self._tensors[index].name

    def binding_is_input(self, index):
        return self._bound(index) in self._inputs

    def get_binding_dtype(self, index):
        return self._bound(index).dtype

    def get_binding_shape(self, index):
        return self._bound(index).shape

    def create_execution_context(self):
        return IExecutionContext(self)


class IExecutionContext(Strict):
    def __init__(self, engine):
        self._engine, self._profile, self._shapes, self._addresses, self._allocators = engine, 0, {}, {}, {}
        context = weakref.ref(self)
        self._in_graph = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0 if context()._run(None) else ILLEGAL_ADDRESS)

    def set_optimization_profile_async(self, profile, stream):
        self._profile, self._shapes = profile, {}
        return True

    def set_input_shape(self, name, shape):
        return self._set_shape(name, shape)

    def set_binding_shape(self, index, shape):
        return self._set_shape(self._name_in_profile(index), shape)

    def get_tensor_shape(self, name):
        return self._shape(name)

    def get_binding_shape(self, index):
        return self._shape(self._name_in_profile(index))

    def set_tensor_address(self, name, address):
        self._addresses[name] = address

    def set_output_allocator(self, name, allocator):
        self._allocators[name] = allocator

    def execute_async_v3(self, stream):
        return self._execute(stream)

    def execute_async_v2(self, addresses, stream):
        start = self._profile * len(self._engine._tensors)
        self._addresses = {tensor.name: addresses[start + index] for index, tensor in enumerate(self._engine._tensors)}
        return self._execute(stream)

    def _name_in_profile(self, index):
        assert index // len(self._engine._tensors) == self._profile
        return self._engine._bound(index).name

    def _set_shape(self, name, shape):
        smallest, largest = self._engine._profiles[self._profile].get(name, (shape, shape))
        self._shapes[name] = shape
        return all(low <= size <= high for low, size, high in zip(smallest, shape, largest))

    def _shape(self, name):
        value = next(value for value in self._engine._session.get_outputs() if value.name == name)
        if "found" in value.shape:
            return self._engine._named[name].shape
        feed = {t.name: np.zeros(self._shapes.get(t.name, t.shape), t.onnx_dtype) for t in self._engine._inputs}
        return self._engine._session.run([name], feed)[0].shape

    def _execute(self, stream):
        assert stream, "the default stream must not be used"
        if ctypes.CDLL("libcuda.so.1").capture_engine(ctypes.c_void_p(stream), self._in_graph):
            return True
        return self._run(stream)

    def _run(self, stream):
        if misbehaves("busy"):
            time.sleep(0.05)
        feed = {}
        for tensor in self._engine._inputs:
            shape = self._shapes.get(tensor.name, tensor.shape)
            raw = ctypes.string_at(self._addresses[tensor.name], int(np.prod(shape)) * np.dtype(tensor.numpy).itemsize)
            feed[tensor.name] = np.frombuffer(raw, tensor.numpy).reshape(shape).astype(tensor.onnx_dtype)
        if any((array == 13).any() for array in feed.values()) and self._engine._fault:
            if self._engine._fault == "crash_on_13":
                os.kill(os.getpid(), signal.SIGSEGV)
            if self._engine._fault == "fail_on_13":
                return False
            while self._engine._fault == "wait_on_13" and not misbehaves("go_on"):
                time.sleep(0.01)
            time.sleep(3600 if self._engine._fault == "hang_on_13" else 0.1)
        for value, array in zip(self._engine._session.get_outputs(), self._engine._session.run(None, feed)):
            array = array * np.inf if self._engine._overflows else array
            array = np.where(abs(array - 0.9) < 0.06, 0, array) if self._engine._lossy else array
            raw, allocator = (
                array.astype(self._engine._named[value.name].numpy).tobytes(),
                self._allocators.get(value.name),
            )
            if allocator:
                arguments = (value.name, None, len(raw), 256)
                address = (
                    allocator.reallocate_output(*arguments)
                    if before(10)
                    else allocator.reallocate_output_async(*arguments, stream)
                )
                allocator.notify_shape(value.name, array.shape)
            ctypes.memmove(address if allocator else self._addresses[value.name], raw, len(raw))
        return True


def session(model):
    return onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])


def init_libnvinfer_plugins(logger, namespace):
    trt["plugins_registered"] = True


def nptype(dtype):
    raise AttributeError("module 'numpy' has no attribute 'bool'")


def names_of(release):
    """TensorRT 7's binding is not open source. All that matters of it is that it lacks build_serialized_network."""
    return NAMES[release] if release in NAMES else dict(NAMES["8.0.1"], Builder=[])


def become(module, release, root):
    trt.update(root=root, __version__=release, plugins_registered=False)
    for name, members in names_of(release).items():
        if isinstance(members, dict):
            trt[name] = enum.IntEnum(name, members)
            continue
        trt[name] = ours = globals()[name]
        for member in [member for member in vars(ours) if not member.startswith("_") and member not in (members or ())]:
            delattr(ours, member)
    module.update({name: trt[name] for name in names_of(release)}, __version__=release)
