"""INT8 calibration, for releases up to 10."""

from typing import Any, Callable, Dict, List, Optional

from jetfleet_client.wire import read_frames
from jetfleet_runtime.backend import BuildJob, Progress
from jetfleet_runtime.casts import cast
from jetfleet_runtime.cuda.base import Buffer, Cuda
from jetfleet_runtime.trt.release import Release, subclass_instance

# A cache is used only by the calibrator that its first line names.
CALIBRATORS = {
    b"EntropyCalibration2": "IInt8EntropyCalibrator2",
    b"EntropyCalibration": "IInt8EntropyCalibrator",
    b"MinMaxCalibration": "IInt8MinMaxCalibrator",
}


def calibrate(
    release: Release,
    builder: Any,
    network: Any,
    config: Any,
    job: BuildJob,
    cuda: Callable[[], Cuda],
    progress: Progress,
) -> Any:
    """Set the build up to calibrate. Keep the result alive until the build ends."""
    cache = None
    if job.calibration_cache:
        with open(job.calibration_cache, "rb") as file:
            cache = file.read()
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    dtypes = {tensor.name: release.dtype_name(tensor.name, tensor.dtype) for tensor in inputs}
    samples = job.samples or ""
    # Calibration runs at one shape, so it takes the samples that are shaped like the first.
    shapes = {name: tensor.shape for name, tensor in next(read_frames(samples))[1].items()}
    batches = (tensors for _, tensors in read_frames(samples) if all(tensors[n].shape == s for n, s in shapes.items()))
    buffers: Dict[str, Buffer] = {}

    def get_batch_size(_self: Any) -> int:
        return 1  # with an explicit batch dimension, the profile's shape counts instead

    def get_batch(_self: Any, names: List[str]) -> Optional[List[int]]:
        batch = next(batches, None)
        progress("calibrating" if batch else "choosing kernels", None)
        if batch is None:
            return None
        addresses = [
            buffers.setdefault(name, Buffer(cuda())).upload(cast(name, batch[name], dtypes[name]).data)
            for name in names
        ]
        cuda().synchronize()
        return addresses

    def read_calibration_cache(_self: Any) -> Optional[bytes]:
        return cache

    def write_calibration_cache(_self: Any, _cache: Any) -> None:
        """Discard the cache. The samples are kept instead, since another release would calibrate differently."""

    if job.profiles:
        profile = builder.create_optimization_profile()
        for name in job.profiles[0]:
            profile.set_shape(name, shapes[name], shapes[name], shapes[name])
        config.set_calibration_profile(profile)
    algorithm = (cache or b"").partition(b"\n")[0].strip().rpartition(b"-")[2]
    base = getattr(release.trt, CALIBRATORS.get(algorithm, "IInt8EntropyCalibrator2"))
    calibrator = subclass_instance(base, get_batch_size, get_batch, read_calibration_cache, write_calibration_cache)
    cuda()  # the context must be current before TensorRT calls back
    config.int8_calibrator = calibrator
    return calibrator
