import json
import os
import subprocess

import pytest

from jetfleet_agent.config import Config
from jetfleet_agent.host import system
from jetfleet_agent.rules.diagnosis import Facts, diagnose
from jetfleet_agent.runtime.discovery import discover
from jetfleet_agent.runtime.launcher import Launcher
from tests.support.fleet import run
from tests.support.interpreters import SimulatedJetson


@pytest.fixture
def jetson(tmp_path):
    return SimulatedJetson(tmp_path, "8.5.2.2")


def doctor(jetson, status):
    (jetson.root / "agent.toml").write_text(f'host_root = "{jetson.root}"\npython = "{jetson.python}"')
    report = json.loads(run("jetfleet_agent", "doctor", "--json", "--state-dir", jetson.root, status=status).stdout)
    return {finding["code"]: f"{finding['cause']} {finding['remedy']}" for finding in report["findings"]}


def test_a_jetson_without_pycuda_is_warned_and_works(jetson):
    assert "still build and serve" in doctor(jetson, 0)["no_pycuda"]


def test_missing_is_told_from_failing_to_import(jetson):
    jetson.interpreter.put("tensorrt", "import tensorrt_bindings")
    assert "installed but fails to import" in doctor(jetson, 1)["import_failed"]
    jetson.interpreter.put("tensorrt", "import os; os.abort()")
    assert "Aborted" in doctor(jetson, 1)["probe_failed"]
    (jetson.interpreter.packages / "tensorrt.py").unlink()
    assert "python3-libnvinfer" in doctor(jetson, 1)["missing"]


def test_a_container_without_the_nvidia_runtime(jetson):
    jetson.driver.write_bytes(b"")  # such images hold empty placeholders
    jetson.write(".dockerenv", "")
    assert "--runtime nvidia" in doctor(jetson, 1)["no_gpu"]


def test_a_stray_library_of_another_release(jetson):
    library, source = (
        jetson.root / "libnvinfer.so.8",
        jetson.write("old.c", "int getInferLibVersion() { return 8201; }"),
    )
    subprocess.run(["gcc", "-shared", "-o", library, source], check=True)
    (jetson.interpreter.packages / "stray.pth").write_text(f"import ctypes; ctypes.CDLL({str(library)!r})")
    assert "binding is 8.5.2.2, but it loaded libnvinfer 8.2.1" in doctor(jetson, 1)["library_mismatch"]


@pytest.mark.parametrize(
    ("facts", "code", "words"),
    [
        (Facts(missing_groups=["render", "video"]), "missing_groups", "usermod -aG render,video"),
        (Facts(writable=False, state_dir="/s"), "unwritable", "/s is not writable"),
        (Facts(free_bytes=1), "disk_full", "under 64 MiB"),
        (Facts(clock=0), "wrong_clock", "years behind"),
        (Facts(clock_error_s=3600), "wrong_clock", "60 minutes ahead"),
        (Facts(broker_error="h:1: refused"), "broker_unreachable", "h:1: refused"),
    ],
)
def test_each_fault_of_the_host_has_a_cause_and_a_remedy(facts, code, words):
    (finding,) = diagnose(facts)
    assert finding.code == code
    assert words in f"{finding.cause} {finding.remedy}"
    assert diagnose(Facts()) == ()


def test_the_fingerprint_follows_tensorrt_l4t_and_module_and_is_otherwise_steady(jetson, tmp_path):
    config = Config(host_root=jetson.root)

    def fingerprint():
        return discover(Launcher(tmp_path, config), config, None).platform.fingerprint

    seen = [fingerprint(), fingerprint()]
    for change in (
        lambda: jetson.install("8.6.1"),
        lambda: jetson.install("8.6.1", "36.3.0"),
        lambda: jetson.write("sys/firmware/devicetree/base/model", "NVIDIA Jetson AGX Orin\0"),
    ):
        change()
        seen.append(fingerprint())
    assert seen[0] == seen[1]
    assert len(set(seen)) == 4


def test_thermal_zones_that_lie_or_hang_are_left_out(jetson):
    zones = {"CPU-therm": "41500", "PMIC-Die": "100000", "cv0-thermal": "-256000", "cv1-thermal": None}
    for number, (name, value) in enumerate(zones.items()):
        reading = jetson.write(f"sys/class/thermal/thermal_zone{number}/type", name).with_name("temp")
        reading.write_text(value) if value else os.mkfifo(reading)
    assert system.temperatures(jetson.root) == {"cpu": 41.5}
