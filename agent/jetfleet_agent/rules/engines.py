"""Engines, the key that they are filed under, and the slots that name the active ones."""

from datetime import datetime

from jetfleet_protocol.encoding import Value, digest_of
from jetfleet_protocol.manifest import Graph, Manifest
from jetfleet_protocol.status import Platform


class PassedCheck(Value):
    verdict: str
    error: float
    latency_ms: float


class Engine(Value):
    build: str  # random; a rebuild can give the very same bytes
    key: str
    rebuild: int
    fingerprint: str
    plan: str  # SHA-256
    size: int
    precision: str
    notes: tuple[str, ...] = ()
    built_at: datetime
    passed: dict[str, PassedCheck] = {}  # noqa: RUF012 (pydantic copies it); by proof_key

    def check_for(self, manifest: Manifest) -> PassedCheck | None:
        return self.passed.get(proof_key(manifest))


class Slot(Value):
    """One model name on this device. It holds whole manifests, so that a rebuild needs no server."""

    manifest: Manifest
    engine: Engine
    last_good: Manifest | None = None


def engine_key(manifest: Manifest, graph: Graph, platform: Platform) -> str:
    """Labels and samples are left out, so a version that changes only those reuses the engine."""
    calibration = manifest.proof.samples.sha256 if manifest.recipe.precision == "int8" else None
    return digest_of([file.sha256 for file in graph.files], manifest.recipe, calibration, platform.fingerprint)[:32]


def proof_key(manifest: Manifest) -> str:
    return digest_of(manifest.proof, manifest.task.kind)[:16]


def graphs_for(manifest: Manifest, platform: Platform) -> list[Graph]:
    """The graphs that this platform could build, best first."""
    release = platform.tensorrt
    if release is None:
        return [manifest.original]
    meant = [graph for graph in manifest.variants if graph.is_meant_for(release)]
    return [*meant, manifest.original, *(graph for graph in manifest.variants if graph not in meant)]
