"""Failures with a class that the agent can act on."""

import re

BAD_INPUT = "bad_input"
BROKEN_PLATFORM = "broken_platform"
BUILD_FAILED = "build_failed"
DAMAGED = "damaged"
GPU_FAULT = "gpu_fault"
NO_DLA = "no_dla"
OUT_OF_MEMORY = "out_of_memory"
PARSE_FAILED = "parse_failed"
RUN_FAILED = "run_failed"
SHAPES = "shapes"
UNLOADABLE = "unloadable"
UNSUPPORTED_OPERATOR = "unsupported_operator"
UNSUPPORTED_TYPE = "unsupported_type"

_MEMORY = re.compile(r"out ?of ?memory|bad_alloc|(failed to|could not|cannot) allocate", re.I)


class Fault(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def classed(message: str, otherwise: str) -> Fault:
    """Give an error its kind. Any step can run out of memory, and libraries say so only in the message."""
    return Fault(OUT_OF_MEMORY if _MEMORY.search(message) else otherwise, message)


def as_fault(error: Exception, otherwise: str) -> Fault:
    if isinstance(error, Fault):
        return error
    message = "{}: {}".format(type(error).__name__, error)
    return Fault(OUT_OF_MEMORY, message) if isinstance(error, MemoryError) else classed(message, otherwise)
