"""Which precision a build can really have, and which flags give it."""

from typing import List, NamedTuple

from jetfleet_runtime.backend import BuildJob


class Choice(NamedTuple):
    obtained: str
    flags: List[str]
    calibrate: bool
    notes: List[str]


def choose_precision(
    job: BuildJob, strongly_typed: bool, fast_fp16: bool, fast_int8: bool, has_fp16_tensors: bool
) -> Choice:
    wanted, declared = job.precision, job.graph_precision
    if strongly_typed:
        if declared in (wanted, "int8") or wanted == "fp32":
            return Choice(declared, [], False, [])
        reason = "takes INT8 only from Q/DQ nodes" if wanted == "int8" else "needs an FP16 graph, which is not here"
        return Choice(declared, [], False, ["Built in {}: this TensorRT {}.".format(declared, reason)])
    calibrate = wanted == "int8" and declared != "int8" and fast_int8
    int8 = declared == "int8" or calibrate
    # TensorRT refuses FP16 tensors without the flag. With INT8, it is for the layers that have no INT8 kernel.
    fp16 = has_fp16_tensors or declared == "fp16" or (wanted != "fp32" and fast_fp16)
    obtained = "int8" if int8 else "fp16" if fp16 else "fp32"
    short = wanted != "fp32" and obtained not in (wanted, "int8")
    notes = ["Built in {}: this GPU has no fast {}.".format(obtained, wanted)] if short else []
    if wanted == "fp32" and obtained == "fp16":
        notes.append("Built in fp16: the graph has FP16 tensors.")
    return Choice(obtained, ["FP16"] * fp16 + ["INT8"] * int8, calibrate, notes)
