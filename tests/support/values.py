"""Manifests, platforms and engines for tests of pure rules."""

import hashlib
from datetime import datetime, timezone

from jetfleet_agent.rules.engines import Engine, PassedCheck, engine_key, proof_key
from jetfleet_protocol.manifest import File, Graph, Manifest, Proof, Recipe, Tolerance
from jetfleet_protocol.status import Platform


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def file(name):
    return File(name=name, sha256=sha(name), size=10)


def manifest(version=1, name="m", **changes):
    tolerance = Tolerance(median=0.02, max=0.1)
    proof = Proof(
        samples=file("samples"), expected=file(f"{name}{version}.out"), count=1, real=True, tolerance=tolerance
    )
    original = Graph(files=(file(f"{name}{version}.onnx"),))
    values = {"original": original, "proof": proof, "recipe": Recipe(), "inputs": (), "outputs": ()} | changes
    return Manifest(name=name, version=version, digest=sha(f"{name}{version}"), **values)


def platform(version="8.5.2.2", **changes):
    return Platform(**{"fingerprint": version, "usable": True, "backend": "tensorrt", "version": version} | changes)


def engine(of, on, rebuild=0, checked=True, graph=None):
    key = engine_key(of, graph or of.original, on)
    return Engine(
        build=f"{key}-{rebuild}",
        key=key,
        rebuild=rebuild,
        fingerprint=on.fingerprint,
        plan=sha(key),
        size=10,
        precision="fp32",
        built_at=datetime(2026, 1, 1, tzinfo=timezone.utc),
        passed={proof_key(of): PassedCheck(verdict="verified", error=0, latency_ms=1)} if checked else {},
    )
