import pytest

from tests.support.faults import Disk
from tests.support.fleet import Device


@pytest.fixture
def disk(tmp_path):
    with Disk(tmp_path / "disk") as mounted:
        yield mounted


@pytest.fixture
def carded(disk, own_site, tmp_path):
    """A device whose state is on the disk, with run/ elsewhere as the installer has it."""
    device = Device(own_site.fleet, tmp_path, "carded", disk.path)
    (tmp_path / "run").mkdir()
    (device.state / "run").symlink_to(tmp_path / "run")
    device.configure(results_flush_s=0.5)
    yield own_site.enrol(device)
    device.close()  # before its disk goes
