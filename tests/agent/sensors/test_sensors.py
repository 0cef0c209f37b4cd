import json
import os
import shutil
import subprocess
import sys

import pytest

from jetfleet_agent.sensors import readers
from jetfleet_agent.sensors.sampler import Sampler
from tests.support import boards
from tests.support.interpreters import DOUBLES, Interpreter
from tests.support.needs import ROOT, skip_for_want_of

OF_BOARD = ("source", "gpu_percent", "gpu_mhz", "temperatures_c", "power_w", "fan_percent", "power_mode", "throttled")


def sampled(root, sampler=None):
    sample = (sampler or Sampler(root, root)).sample()
    return tuple(getattr(sample, name) for name in OF_BOARD)


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    if not shutil.which("gcc"):
        skip_for_want_of("gcc, to build the stand-in for NVML")
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", DOUBLES / "libnvidia-ml.c"], check=True
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}")


@pytest.mark.parametrize(
    ("board", "expected"),
    [
        (
            boards.nano,
            ("sysfs", 99.7, 921.6, {"ao": 44, "cpu": 38.5, "gpu": 37, "thermal": 37.8}, 4.2, 0, "MAXN", False),
        ),
        (boards.xavier, ("sysfs", 0, 114.8, {"aux": 49.5, "cpu": 51}, 6, 100, "MODE_20W_6CORE", True)),
        (boards.orin, ("sysfs", 42.5, 612, {"cpu": 61.3, "gpu": 58, "tj": 61.3}, 16, 20, "MODE_30W", False)),
        (boards.thor, ("sysfs+nvml", 73, 1575, {"cpu": 47, "gpu": 52, "tj": 48}, 41.2, None, None, False)),
        (lambda root: boards.write(root, {"dev/nvidiactl": ""}), ("nvml", 73, 1400, {"gpu": 52}, 9, None, None, False)),
        (lambda root: root, ("psutil", *[None] * 7)),
    ],
    ids=["nano", "xavier", "orin", "thor", "x86", "no gpu"],
)
def test_each_board_is_read_and_what_it_lacks_is_absent(board, expected, tmp_path, nvml):
    assert sampled(board(tmp_path)) == expected


def test_a_sum_of_rails_with_one_unreadable_is_no_figure(tmp_path):
    boards.orin(tmp_path)
    (tmp_path / "sys/bus/i2c/devices/1-0040/hwmon/hwmon1/curr2_input").unlink()
    assert Sampler(tmp_path, tmp_path).sample().power_w is None


def test_load_is_averaged_and_a_short_throttling_is_remembered_for_one_sample(tmp_path):
    sampler = Sampler(boards.xavier(tmp_path), tmp_path)
    sampler.glance()
    boards.write(tmp_path, {"sys/devices/platform/gpu.0/load": 800, "sys/class/thermal/cooling_device1/cur_state": 0})
    sampler.glance()
    assert [(s.gpu_percent, s.throttled) for s in (sampler.sample(), sampler.sample())] == [(40, True), (80, False)]


@pytest.mark.parametrize(
    ("client", "problem"),
    [
        ("import time; time.sleep(600)", "did not finish"),
        ("raise RuntimeError('Mismatch version jtop service: [4.3] and client: [7.2]')", "Mismatch version"),
        ("import os; os.abort()", "without a result"),
    ],
)
def test_a_broken_jetson_stats_costs_nothing_and_is_named(client, problem, tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "DEADLINE_S", 2 if "sleep" in client else 60)
    root, tries = boards.xavier(tmp_path), tmp_path / "tries"
    Interpreter(root / "opt/jtop", inherit=False).put("jtop", f"open({str(tries)!r}, 'a').write('x')\n{client}")
    boards.write(root, {"run/jtop.sock": "", "usr/local/bin/jtop": "#!/opt/jtop/bin/python"})
    sampler = Sampler(root, root)
    for sample in (sampler.sample(), sampler.sample()):
        assert (sample.source, sample.power_w) == ("sysfs", 6)
        assert problem in sample.source_problem
    assert tries.read_text() == "x"


REAL_SERVICE = """
set -eu
mount -t tmpfs none /run
mount -t tmpfs none "$SCRATCH"
echo "jtop:x:0:" | cat /etc/group - >"$SCRATCH/group"
mount --bind "$SCRATCH/group" /etc/group
mount --bind "$BOARD/sys" /sys
PATH=$BOARD/usr/sbin:$PATH HOME=$SCRATCH "$PYTHON" -c "
import sys
sys.prefix = '$SCRATCH'
from jtop.service import JtopServer
JtopServer().loop_for_ever()" >&2 &
"$PYTHON" -c "
from pathlib import Path
from jetfleet_agent.sensors.sampler import Sampler
from tests.support.fleet import wait_for
wait_for(Path('/run/jtop.sock').exists, timeout=40)
print(Sampler(Path('/'), Path('/')).sample().model_dump_json())"
"""


def test_the_real_jetson_stats_service_is_read(tmp_path):
    sandbox = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if os.geteuid() or subprocess.run([*sandbox, "true"]).returncode:
        skip_for_want_of("root, to give jetson-stats a made-up /sys")
    board = boards.orin(tmp_path / "board", unreadable_zones=False)
    clocks = [f"{kind}_{end}_freq" for kind in ("scaling", "cpuinfo") for end in ("min", "max", "cur")]
    for core in range(os.cpu_count()):
        boards.write(
            board / f"sys/devices/system/cpu/cpu{core}/cpufreq", dict.fromkeys([*clocks, "scaling_governor"], 1000)
        )
    boards.write(board, {"sys/devices/virtual/dmi/id/board_name": "made up"})
    (tmp_path / "scratch").mkdir()
    paths = {"BOARD": str(board), "SCRATCH": str(tmp_path / "scratch"), "PYTHON": sys.executable}
    done = subprocess.run(
        [*sandbox, "sh", "-c", REAL_SERVICE], env=os.environ | paths, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    sample = json.loads(done.stdout)
    assert sample["source_problem"] is None, done.stderr
    # Its total counts the memory rail a second time.
    assert [sample[name] for name in OF_BOARD] == [
        "jetson-stats",
        42.5,
        612,
        {"cpu": 61.3, "gpu": 58, "tj": 61.3},
        17,
        20,
        "MODE_30W",
        False,
    ]
