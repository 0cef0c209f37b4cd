"""Bytes on the wire beside xdelta3, and the speed of a download beside HTTPS and beside a thin link's own."""

import io
import re
import ssl
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from jetfleet_protocol.patches import apply_patch, make_patch
from jetfleet_server.modelfiles.regions import matched, regions_of
from tests.support import models
from tests.support.fleet import Device, Fleet, Site, wait_for
from tests.support.ports import reserved_ports
from tests.support.proxy import Proxy

# The second is the first, trained further on another task.
FINE_TUNE = ("distilbert/distilbert-base-uncased", "distilbert/distilbert-base-uncased-finetuned-sst-2-english")
FILE_SERVER = """
import sys, uvicorn
from starlette.staticfiles import StaticFiles
folder, port, stem = sys.argv[1:]
tls = {"ssl_certfile": stem + ".crt", "ssl_keyfile": stem + ".key"}
uvicorn.run(StaticFiles(directory=folder), port=int(port), log_level="error", **tls)
"""


def published_weights(repository: str, folder: Path) -> Path:
    """As the initializers of an empty graph; a real one adds a few hundred kB."""
    weights = load_file(hf_hub_download(repository, "model.safetensors"))
    return models.save(folder, [], {}, {}, {name: array for name, array in weights.items() if "vocab_" not in name})


def compare(title: str, new: Path, old: Path | None) -> None:
    size, started = new.stat().st_size, time.monotonic()
    pieces = matched(regions_of(new, None, size), regions_of(old, None, old.stat().st_size) if old else [])
    with new.open("rb") as file, old.open("rb") if old else io.BytesIO() as source:
        patch, made = b"".join(make_patch(file, source, pieces)), time.monotonic()
        result, applied = b"".join(apply_patch(io.BytesIO(patch), source, size)), time.monotonic()
    assert result == new.read_bytes()
    window = ("-B", str(max(size, old.stat().st_size) + 1), "-s", old) if old else ()
    xdelta = subprocess.run(["xdelta3", "-e", "-c", *window, new], capture_output=True, check=True).stdout
    print(
        f"{title:24} {size / 1e6:5.0f} MB: patch {len(patch) / size:6.1%}, made in {made - started:.1f} s and applied "
        f"in {applied - made:.1f} s; xdelta3 {len(xdelta) / size:6.1%} in {time.monotonic() - applied:.0f} s",
        flush=True,
    )


def download_rate(site: Site, device: Device, megabytes: int, seed: int) -> float:
    """In bytes a second, by the agent's own log."""
    before = len(device.log)
    site.deploy(models.heavy(site.folder, megabytes, seed=seed), name=f"m{seed}")
    size, seconds = re.findall(r"Downloaded (\d+) bytes of .*patch.* in ([\d.]+) s", device.log[before:])[0]
    return int(size) / float(seconds)


def https_rate(url: str, tls: ssl.SSLContext, target: Path) -> float:
    started = time.monotonic()
    with httpx.stream("GET", url, verify=tls) as response, target.open("wb") as file:
        size = sum(map(file.write, response.raise_for_status().iter_raw()))
    return size / (time.monotonic() - started)


def speeds(folder: Path) -> None:
    (port,), sample = reserved_ports(1), models.heavy(folder, 256)
    with (
        Fleet(folder) as fleet,
        fleet.site(folder) as site,
        Proxy(fleet.mqtt_port, bits_per_s=2e6, delay_s=0.2) as proxy,
    ):
        device = site.device()
        with subprocess.Popen(
            [sys.executable, "-c", FILE_SERVER, folder, str(port), fleet.home / "run/listener"]
        ) as web:
            try:
                download_rate(site, device, 1, 99)
                url = f"https://127.0.0.1:{port}/{sample.name}"
                pairs = [
                    (download_rate(site, device, 256, n), https_rate(url, fleet.tls, folder / "copy")) for n in range(3)
                ]
            finally:
                web.kill()
        ours, theirs = (statistics.median(rates) / 1e6 for rates in zip(*pairs, strict=True))
        print(f"Loopback: {ours:.0f} MB/s; httpx from uvicorn {theirs:.0f} MB/s; {ours / theirs:.2f} times", flush=True)
        device.stop()
        proxy.route(device)
        device.start()
        wait_for(lambda: device.model("m2").get("state") == "serving")
        print(f"2 Mbit/s with 200 ms: {8 * download_rate(site, device, 12, 7) / 2e6:.0%} of the link")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        if sys.argv[1:] != ["speed"]:
            base = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
            compare("first copy", base, None)
            compare("last layer changed", models.retrained(base, work / "last", "/layer.5/"), base)
            compare("all changed by 1%", models.retrained(base, work / "all"), base)
            pretrained, tuned = (published_weights(name, work) for name in FINE_TUNE)
            compare("DistilBERT to SST-2", tuned, pretrained)
        speeds(work)
