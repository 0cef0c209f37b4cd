"""Building a TensorRT plan from ONNX."""

import os
import re
import sys
from typing import Any, Callable, Iterator, List, Set

from jetfleet_runtime import faults
from jetfleet_runtime.backend import PLAN_FILE, BuildJob, Built, Progress
from jetfleet_runtime.cuda.base import Cuda
from jetfleet_runtime.faults import Fault
from jetfleet_runtime.interface import Profile
from jetfleet_runtime.trt.calibration import calibrate
from jetfleet_runtime.trt.precision import choose_precision
from jetfleet_runtime.trt.release import Release

SHORT_OF_MEMORY = "Built with too little memory to try every kernel, so it may be slower. Free memory, then rebuild it."
_UNKNOWN_OPERATOR = re.compile(r"Plugin not found|No importer registered|creator && |checkFallbackPluginImporter", re.I)
_UNKNOWN_TYPE = re.compile(r"Unsupported ONNX data type|convertDtype|unsupported (data ?)?type", re.I)
_NO_KERNEL = re.compile(r"Could not find any implementation", re.I)  # it quotes nodes, such as Reshape_4
_SHAPES = re.compile(r"optimization profile|kOPT|kMIN|kMAX|reshape|dimensions? (mis)?match|broadcast", re.I)


def build(release: Release, job: BuildJob, cuda: Callable[[], Cuda], progress: Progress) -> Built:
    trt = release.trt
    progress("starting the builder", None)
    builder = trt.Builder(release.logger)
    network = release.create_network(builder)
    progress("parsing", None)
    parser = trt.OnnxParser(network, release.logger)  # owns the weights until the build ends
    if not parser.parse_from_file(job.onnx):
        raise _parse_fault(release, parser)

    config = builder.create_builder_config()
    release.limit_memory(config, job.workspace_bytes, job.tactic_bytes)
    release.use_library_tactics(config, job.library_tactics)
    _add_profiles(release, builder, network, config, job)
    typed = release.strongly_typed
    choice = choose_precision(
        job,
        strongly_typed=typed,
        fast_fp16=typed or builder.platform_has_fast_fp16,
        fast_int8=typed or builder.platform_has_fast_int8,
        has_fp16_tensors=any(tensor.dtype == trt.DataType.HALF for tensor in _tensors(network)),
    )
    for flag in choice.flags:
        config.set_flag(getattr(trt.BuilderFlag, flag))
    if choice.flags:
        _keep_fp32(release, network, config, set(job.keep_fp32))
    if job.dla_core is not None:
        _use_dla(trt, builder, config, job.dla_core)
    keep_alive: List[Any] = [_use_timing_cache(config, job), release.watch_progress(config, progress)]
    if choice.calibrate:
        keep_alive.append(calibrate(release, builder, network, config, job, cuda, progress))

    progress("choosing kernels", None)
    release.take_errors()
    # Only the result decides: TensorRT logs errors for kernels that it merely skips.
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise build_fault(release.version, release.take_errors() or "It gave no reason.", release.skipped_for_memory)
    _write(os.path.join(job.folder, PLAN_FILE), plan)
    if release.skipped_for_memory:  # its timing cache would pass the slower kernels on to every later build
        return Built(choice.obtained, [*choice.notes, SHORT_OF_MEMORY])
    timings = config.get_timing_cache()
    if job.new_timing_cache and timings is not None:
        _write(job.new_timing_cache, timings.serialize())
    return Built(choice.obtained, choice.notes)


def build_fault(version: str, reason: str, skipped_for_memory: bool = False) -> Fault:
    if skipped_for_memory and _NO_KERNEL.search(reason):
        return Fault(
            faults.OUT_OF_MEMORY, "TensorRT {} had too little memory for any kernel. {}".format(version, reason)
        )
    kind = faults.SHAPES if _SHAPES.search(reason) and not _NO_KERNEL.search(reason) else faults.BUILD_FAILED
    return faults.classed("TensorRT {} cannot build the model. {}".format(version, reason), kind)


def _layers(network: Any) -> Iterator[Any]:
    return (network.get_layer(index) for index in range(network.num_layers))


def _tensors(network: Any) -> Iterator[Any]:
    yield from (network.get_input(index) for index in range(network.num_inputs))
    yield from (layer.get_output(index) for layer in _layers(network) for index in range(layer.num_outputs))


def _keep_fp32(release: Release, network: Any, config: Any, tensors: Set[str]) -> None:
    """Keep some layers in FP32.

    They are found by the tensors that they write, since an ONNX node need not have a name.
    """
    fp32 = release.trt.DataType.FLOAT
    for layer in _layers(network):
        if layer.num_outputs == 1 and layer.get_output(0).name in tensors and layer.get_output(0).dtype == fp32:
            layer.precision = fp32
            layer.set_output_type(0, fp32)
            release.obey_precisions(config)


def _parse_fault(release: Release, parser: Any) -> Fault:
    """Make a fault of the parser's first error. The later ones only follow from it."""
    logged = release.take_errors()
    if not parser.num_errors:
        return faults.classed("TensorRT cannot read the model. " + logged, faults.PARSE_FAILED)
    error = parser.get_error(0)
    reason = error.desc().strip()
    if hasattr(error, "node_name"):
        operator, node = error.node_operator(), error.node_name()
    else:  # before 10, only the log names the node
        found = re.search(r'While parsing node number \d+ \[(\S+) -> "(.*?)"\]', release.parser_place)
        operator, node = (found.group(1), "#{} -> {}".format(error.node(), found.group(2))) if found else ("", "")
    place = " at node {!r} ({})".format(node, operator) if operator else ""
    if _UNKNOWN_OPERATOR.search(reason):
        return Fault(
            faults.UNSUPPORTED_OPERATOR,
            "TensorRT {} has no operator {} (node {!r}).".format(release.version, operator, node or error.node()),
        )
    kind = faults.UNSUPPORTED_TYPE if _UNKNOWN_TYPE.search(reason + logged) else faults.PARSE_FAILED
    return faults.classed("TensorRT {} cannot parse the model{}: {}".format(release.version, place, reason), kind)


def _add_profiles(release: Release, builder: Any, network: Any, config: Any, job: BuildJob) -> None:
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in inputs:
        if tensor.is_shape_tensor:
            raise Fault(faults.SHAPES, "The values of input {!r} decide a shape inside the model.".format(tensor.name))
        if -1 in tuple(tensor.shape) and not (job.profiles and all(tensor.name in ranges for ranges in job.profiles)):
            raise Fault(faults.SHAPES, "Input {!r} has dynamic dimensions and no range.".format(tensor.name))
    # 8.5 needs a profile for outputs whose size depends on the data, even when every input is fixed.
    fixed: Profile = {tensor.name: dict.fromkeys(("min", "opt", "max"), tuple(tensor.shape)) for tensor in inputs}
    for ranges in job.profiles or [fixed]:
        profile = builder.create_optimization_profile()
        try:
            for name, limits in ranges.items():
                profile.set_shape(name, tuple(limits["min"]), tuple(limits["opt"]), tuple(limits["max"]))
            accepted = config.add_optimization_profile(profile) >= 0
        except (RuntimeError, ValueError):
            accepted = False
        if not accepted:
            raise Fault(faults.SHAPES, "TensorRT refuses the ranges {}. {}".format(ranges, release.take_errors()))


def _use_dla(trt: Any, builder: Any, config: Any, core: int) -> None:
    if core >= builder.num_DLA_cores:
        raise Fault(
            faults.NO_DLA, "DLA core {} was asked for, and TensorRT sees {} here.".format(core, builder.num_DLA_cores)
        )
    config.default_device_type = trt.DeviceType.DLA
    config.DLA_core = core
    config.set_flag(trt.BuilderFlag.GPU_FALLBACK)  # even reformatting the inputs needs the GPU


def _use_timing_cache(config: Any, job: BuildJob) -> Any:
    timings = b""
    if job.timing_cache:
        with open(job.timing_cache, "rb") as file:
            timings = file.read()
    for content in (timings, b""):
        cache = config.create_timing_cache(content)
        if cache is not None and config.set_timing_cache(cache, False):
            return cache
        print("The timing cache does not fit this device, and is ignored.", file=sys.stderr)
    return None


def _write(path: str, memory: Any) -> None:
    with open(path, "wb") as file:
        file.write(memory)
