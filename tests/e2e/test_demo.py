import json
import signal

import psutil

from jetfleet_server.demo import examples
from tests.support.fleet import Daemon, run, wait_for
from tests.support.needs import downloaded


def processes_in(folder):
    return [p for p in psutil.process_iter(["cmdline"]) if any(str(folder) in word for word in p.info["cmdline"] or [])]


def test_the_demo_names_a_real_photo_with_a_pretrained_model(tmp_path):
    downloaded(examples.pretrained, tmp_path)
    shown = run("jetfleet_server", "demo", "--dir", tmp_path / "demo", "--exit").stdout
    assert "espresso" in shown.partition("LABEL\n")[2].splitlines()[0]
    assert "<Answer of classifier:1 with espresso" in shown
    assert shown.count("classifier:1 serving") == 3
    assert "The backend was" in shown
    assert processes_in(tmp_path) == []


def test_with_no_download_the_demo_says_so_goes_on_and_stays_until_interrupted(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    folder = tmp_path / "a folder with spaces and a long name" / ("x" * 80)
    demo = Daemon(tmp_path / "log", "jetfleet_server", "demo", "--dir", folder, "--devices", 1)
    demo.launch()
    try:
        wait_for(lambda: demo.alive() and "until Ctrl-C" in demo.log, "the tour to end")
        listed = run(
            "jetfleet_server", "device", "list", "--json", env={"JETFLEET_CONFIG": str(folder / "operator.toml")}
        )
        assert json.loads(listed.stdout)[0]["models"]["classifier"]["state"] == "serving"
        demo.process.send_signal(signal.SIGINT)
        wait_for(lambda: "Stopping the demo" in demo.log)
    finally:
        demo.stop()
    assert "Cannot download the pretrained model" in demo.log
    assert "red" in demo.log.partition("LABEL\n")[2].splitlines()[0]
    assert processes_in(tmp_path) == []
