"""The server's operator table against a real TensorRT parser."""

import json
import subprocess

import onnx

from jetfleet_server.intake.operator_table import Use

ASK = """
import json, sys, tensorrt as trt
logger = trt.Logger()
builder = trt.Builder(logger)
flag = getattr(trt.NetworkDefinitionCreationFlag, "EXPLICIT_BATCH", None)
network = builder.create_network(0 if flag is None else 1 << int(flag))
parser = trt.OnnxParser(network, logger)
print(json.dumps([name for name in sys.argv[1:] if parser.supports_operator(name)]))
"""
LAST_KNOWN_OPSET = 24
DENIED = {"NonMaxSuppression", "NonZero", "RoiAlign"}  # 8.5 has importers for these, and says that it has not
BY_PLUGIN = {"DeformConv"}  # TensorRT for RTX has no plugins, so the forecast says maybe


def disagreements(python, release):
    introduced = {}
    for schema in sorted(onnx.defs.get_all_schemas_with_history(), key=lambda schema: schema.since_version):
        if not schema.domain and schema.since_version <= LAST_KNOWN_OPSET:
            introduced.setdefault(schema.name, schema.since_version)
    real = set(json.loads(subprocess.check_output([python, "-c", ASK, *introduced]).splitlines()[-1]))
    since = {name: Use(operator=name, node="", introduced=opset).since for name, opset in introduced.items()}
    return sorted((real ^ {name for name, first in since.items() if first and first <= release}) - DENIED - BY_PLUGIN)
