"""The graphs that some TensorRT releases build in the original's place."""

from collections.abc import Callable
from pathlib import Path

import onnx
from onnx.inliner import inline_local_functions

from jetfleet_protocol.manifest import Graph, Release
from jetfleet_server.intake.constants import Constants
from jetfleet_server.intake.dataflow import overflow_prone
from jetfleet_server.intake.folding import drop_unused, fold_constants
from jetfleet_server.intake.graph import load_graph, load_whole
from jetfleet_server.intake.half import MAX_PROTOBUF_BYTES, to_fp16
from jetfleet_server.intake.limits import ELEVEN, OLDEST
from jetfleet_server.intake.operator_table import OperatorUsage
from jetfleet_server.intake.operator_usage import take_operator_usage
from jetfleet_server.intake.opset import lower_opset
from jetfleet_server.intake.rewrites import cast_bytes_first, rewrite_operators
from jetfleet_server.intake.workspace import Workspace

Verify = Callable[[Path, bool], None]  # raises unless that graph answers as the original does: exactly, or nearly

REWRITTEN, FP16 = "rewritten", "fp16"
TEN: Release = (10, 0)


class Variants:
    def __init__(self, workspace: Workspace, path: Path, original: Graph, operator_usage: OperatorUsage) -> None:
        self.graphs: list[Graph] = []
        self.usage_by_purpose = {original.purpose: operator_usage}
        self.warnings: list[str] = []
        self._workspace, self._original, self._paths = workspace, original, {original.purpose: path}

    def add_rewritten(self, verify: Verify) -> None:
        """Add a graph with constants folded, and newer operators written out in older ones.

        It shares the original's weight files."""
        operator_usage, source = self.usage_by_purpose[self._original.purpose], self._paths[self._original.purpose]
        if all(use.since == OLDEST for use in operator_usage.uses):
            return
        path = source.with_name(f"{self._original.files[0].sha256[:12]}.rewritten.onnx")
        try:
            model = rewrite(load_graph(source), source.parent)
            constants = Constants(model, source.parent)
            after = take_operator_usage(model, constants)
            remaining = {(use.operator, use.form) for use in after.uses}
            gone = [
                use for use in operator_usage.uses if (use.operator, use.form) not in remaining and use.since != OLDEST
            ]
            # 8.6 lists LayerNormalization, and is reported not to parse it on a Jetson.
            limits = [TEN if use.operator == "LayerNormalization" else use.since for use in gone]
            if not limits:
                return
            path.write_bytes(model.SerializeToString())
            keep_fp32 = overflow_prone(model, constants)
            del model, constants
            verify(path, True)
        except Exception as error:  # onnx fails in many ways, and newer releases do without this graph
            self.warnings.append(f"No graph for older TensorRT could be made: {_brief(error)}.")
            return
        changes = {
            "purpose": REWRITTEN,
            "files": (self._workspace.add(path), *self._original.files[1:]),
            "before": None if None in limits else max(filter(None, limits)),
            "keep_fp32": keep_fp32,
        }
        self.graphs.append(self._original.model_copy(update=changes))
        self.usage_by_purpose[REWRITTEN], self._paths[REWRITTEN] = after, path

    def add_fp16(self, verify: Verify) -> None:
        source = next((graph for graph in self.graphs if graph.is_meant_for(ELEVEN)), self._original)
        size, folder = sum(file.size for file in source.files), self._workspace.root / FP16
        folder.mkdir()
        try:
            half = to_fp16(load_whole(self._paths[source.purpose]), size, set(source.keep_fp32))
            external = size > MAX_PROTOBUF_BYTES
            onnx.save(half, folder / "fp16.onnx", save_as_external_data=external, location="fp16.weights")
            del half
            verify(folder / "fp16.onnx", False)
        except Exception as error:  # the converter fails in many ways, and only TensorRT 11 needs its result
            self.warnings.append(f"No FP16 graph could be made ({_brief(error)}), so TensorRT 11 will build FP32.")
            return
        files = tuple(map(self._workspace.add, sorted(folder.iterdir())))
        self.graphs.insert(0, Graph(purpose=FP16, files=files, precision="fp16", since=ELEVEN))
        self.usage_by_purpose[FP16] = self.usage_by_purpose[source.purpose]


def rewrite(model: onnx.ModelProto, folder: Path) -> onnx.ModelProto:
    if model.functions:
        model = inline_local_functions(model, convert_version=True)
    fold_constants(model, Constants(model, folder))
    cast_bytes_first(model)
    rewrite_operators(model, Constants(model, folder))
    lower_opset(model, Constants(model, folder))
    drop_unused(model)
    return model


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
