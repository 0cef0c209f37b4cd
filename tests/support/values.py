"""Manifests, platforms and engines for tests of pure rules."""

import hashlib
from datetime import datetime, timezone

from jetfleet_agent.rules.engines import Engine, PassedCheck, proof_key, retry_routes, routes
from jetfleet_protocol.manifest import Comparator, File, Graph, Manifest, Proof, Recipe
from jetfleet_protocol.status import Platform


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def file(name):
    return File(name=name, sha256=sha(name), size=10)


def manifest(version=1, name="m", **changes):
    comparators = (Comparator(kind="relative", output="y", limit=0.1),)
    proof = Proof(
        samples=file("samples"), expected=file(f"{name}{version}.out"), count=1, real=True, comparators=comparators
    )
    original = Graph(files=(file(f"{name}{version}.onnx"),))
    values = {"original": original, "proof": proof, "recipe": Recipe(), "inputs": (), "outputs": ()} | changes
    return Manifest(name=name, version=version, digest=sha(f"{name}{version}"), **values)


def platform(version="8.5.2.2", **changes):
    return Platform(**{"fingerprint": version, "usable": True, "backend": "tensorrt", "version": version} | changes)


def engine(of, on, rebuild=0, checked=True, graph=None, retried=False):
    key = next(r.key for r in (retry_routes if retried else routes)(of, on) if r.graph == (graph or of.original))
    return Engine(
        build=f"{key}-{rebuild}",
        key=key,
        rebuild=rebuild,
        fingerprint=on.fingerprint,
        plan=sha(key),
        size=10,
        precision="fp32",
        built_at=datetime(2026, 1, 1, tzinfo=timezone.utc),
        passed={proof_key(of): PassedCheck(verdict="verified", errors={"y": 0}, latency_ms=1, best_ms=1)}
        if checked
        else {},
    )
