"""Run the kernels on made-up frames and outputs, for the agent to compare with NumPy."""

from typing import Any, Dict

from jetfleet_client import wire
from jetfleet_client.vision.geometry import input_shape
from jetfleet_client.vision.settings import Preprocessing, Table
from jetfleet_client.wire import Tensor, byte_count
from jetfleet_runtime.backend import Picture, Tensors
from jetfleet_runtime.cuda.base import Buffer, Cuda
from jetfleet_runtime.cuda.kernels import Kernels, describe, table_size
from jetfleet_runtime.faults import RUN_FAILED, Fault

GUARD = b"\xa5" * 4096


def try_kernels(cuda: Cuda, case: Dict[str, Any], tensors: Tensors) -> Tensors:
    """Return the input that the first kernel makes of `frame`, and the candidates that the second picks in `output`."""
    frame, output, kernels = tensors["frame"], tensors["output"], Kernels(cuda)
    settings, table = Preprocessing(**case["preprocessing"]), Table(*case["table"])
    size = table_size(table, output.dtype, output.shape)
    if size is None:
        raise Fault(RUN_FAILED, "The kernel cannot read that table.")
    made = {
        "input": Tensor(case["dtype"], input_shape(settings, case["batch"]), b""),
        "candidates": Tensor("float32", (size[0] + 1, size[1] + 1), b""),
    }
    buffers = {name: Buffer(cuda) for name in ("output", *made)}
    lengths = {name: byte_count(tensor.dtype, tensor.shape) for name, tensor in made.items()}
    # Neither starts as zeros, so that a value which is never written shows.
    starts = {n: buffers[n].upload(GUARD + GUARD[:1] * length + GUARD) + len(GUARD) for n, length in lengths.items()}
    picture = Picture("input", made, case["color"], settings, table, case["threshold"])
    kernels.frame.upload(frame.data)
    job = describe(picture, frame, case["dtype"], size, output.dtype)
    kernels.send_job(job, starts["input"], buffers["output"].upload(output.data), starts["candidates"])
    kernels.prepare_frame(picture)
    kernels.pick_candidates()
    views = {name: buffers[name].download(length + 2 * len(GUARD)) for name, length in lengths.items()}
    cuda.synchronize()
    for name, view in views.items():
        if bytes(view[: len(GUARD)]) != GUARD or bytes(view[-len(GUARD) :]) != GUARD:
            raise Fault(RUN_FAILED, "A kernel wrote outside the {}.".format(name))
        made[name] = made[name]._replace(data=bytes(view[len(GUARD) : -len(GUARD)]))
    for buffer in (*buffers.values(), *kernels.buffers):
        buffer.free()
    return made


def try_all(cuda: Cuda, cases: str, answers: str) -> None:
    with open(answers, "wb") as file:
        for case, tensors in wire.read_frames(cases):
            wire.write_frame(file, {}, try_kernels(cuda, case, tensors))
