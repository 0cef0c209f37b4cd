"""Inference requests and responses of the Open Inference Protocol, with its binary tensor extension."""

import json
import math
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, ValidationError, model_validator
from pydantic_core import to_json

from jetfleet_client import Result
from jetfleet_client.wire import ITEM_BYTES, MAX_RANK
from jetfleet_protocol.errors import JetfleetError
from jetfleet_protocol.tensors import Array, Tensors
from jetfleet_protocol.textfiles import describe

DATATYPES = {dtype: dtype.upper().replace("FLOAT", "FP") for dtype in ITEM_BYTES}
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}
UNSUPPORTED = ("classification", "shared_memory_region")


PLATFORMS = {"tensorrt": "tensorrt_plan", "onnxruntime": "onnxruntime_onnx"}  # the protocol's names, by backend


class Part(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        """Drop nulls, which KServe's client and those that are generated from the schema send for optional fields."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Named(Part):
    name: str
    parameters: dict[str, Any] = Field(default_factory=dict)


class Input(Named):
    shape: list[int] = Field(max_length=MAX_RANK)
    datatype: str
    data: Any = None


class Envelope(Part):
    id: str | None = None
    parameters: dict[str, Any] = Field(default_factory=dict)
    inputs: list[Input]
    outputs: list[Named] = Field(default_factory=list)


class Response(NamedTuple):
    head: bytes
    tensors: list[memoryview]


def read_request(body: bytes, head_length: int | None) -> tuple[Envelope, Tensors]:
    at = len(body) if head_length is None else head_length
    try:
        envelope = Envelope.model_validate(json.loads(body[:at]))
    except ValidationError as error:
        raise JetfleetError(f"The request is invalid: {describe(error)}.") from None
    except (ValueError, RecursionError) as error:
        raise JetfleetError(
            f"The request is not JSON: {error}.", "Binary tensors need Inference-Header-Content-Length."
        ) from None
    for named in (*envelope.inputs, *envelope.outputs):
        if asked := next((name for name in UNSUPPORTED if named.parameters.get(name)), None):
            raise JetfleetError(f"{named.name!r} has the parameter {asked}, which is not supported.")
    arrays = {}
    for given in envelope.inputs:
        if given.datatype not in DTYPES or min(given.shape, default=0) < 0 or given.name in arrays:
            raise JetfleetError(
                f"Input {given.name!r} needs a name of its own, a whole shape and one of {', '.join(DTYPES)}."
            )
        dtype, count = np.dtype(DTYPES[given.datatype]), math.prod(given.shape)
        if (size := given.parameters.get("binary_data_size")) is None:
            values = _listed(given, dtype)
        elif size == count * dtype.itemsize <= len(body) - at:
            values, at = np.frombuffer(body, dtype, count, at), at + count * dtype.itemsize
        else:
            raise JetfleetError(
                f"Input {given.name!r} needs {count * dtype.itemsize} bytes, and has {size} of {len(body) - at}."
            )
        if values.size != count or math.prod(filter(None, given.shape)) > 1 << 30:
            raise JetfleetError(f"Input {given.name!r} has {values.size} values, and its shape needs {count}.")
        arrays[given.name] = values.reshape(given.shape)
    if at != len(body):
        raise JetfleetError(f"{len(body) - at} bytes of the request belong to no input.")
    return envelope, arrays


def _listed(given: Input, dtype: "np.dtype[Any]") -> Array:
    try:
        values = np.asarray(given.data)
    except ValueError:
        values = np.asarray(None)
    with np.errstate(all="ignore"):
        if values.dtype.kind in "biuf" and (dtype.kind == "f" or np.array_equal(values.astype(dtype), values)):
            return values.astype(dtype)
    raise JetfleetError(f"The data of input {given.name!r} is not an array of {given.datatype}.")


def write_response(envelope: Envelope, result: Result) -> Response:
    outputs, tensors = [], []
    for wanted in envelope.outputs or [Named(name=name) for name in result]:
        if (array := result.get(wanted.name)) is None:
            raise JetfleetError(f"The model has no output {wanted.name!r}; it has {', '.join(result)}.")
        output = {"name": wanted.name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        if wanted.parameters.get("binary_data", envelope.parameters.get("binary_data_output")):
            tensors.append(array.reshape(-1).view(np.uint8).data)
            outputs.append(output | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            outputs.append(output | {"data": array.ravel().tolist()})
    head = {"model_name": result.model, "model_version": str(result.version), "parameters": {"engine": result.engine}}
    identified = {} if envelope.id is None else {"id": envelope.id}
    return Response(to_json(head | identified | {"outputs": outputs}, inf_nan_mode="null"), tensors)


def metadata(name: str, model: dict[str, Any], backend: str) -> dict[str, Any]:
    def described(specs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [
            {
                "name": spec["name"],
                "datatype": DATATYPES[spec["dtype"]],
                "shape": [-1] if spec["shape"] is None else spec["shape"],
            }
            for spec in specs
        ]

    tensors = {side: described(model[side]) for side in ("inputs", "outputs")}
    return {"name": name, "versions": [str(model["version"])], "platform": PLATFORMS[backend], **tensors}
