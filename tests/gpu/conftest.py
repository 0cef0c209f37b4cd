"""These tests need an NVIDIA GPU, and JETFLEET_TEST_TENSORRT_PYTHON naming a Python that has tensorrt and pycuda."""

import fcntl
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.interpreters import Interpreter


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.timeout(1800))  # builds that share a GPU slow each other several times over


@pytest.fixture(scope="session", autouse=True)
def tensorrt_python():
    python = os.environ.get("JETFLEET_TEST_TENSORRT_PYTHON")
    if not python:
        pytest.skip("needs an NVIDIA GPU: set JETFLEET_TEST_TENSORRT_PYTHON to a Python that has tensorrt")
    return python


@pytest.fixture(autouse=True)
def turn_on_the_gpu(request, tmp_path_factory):
    """Workers share the GPU, except with a test marked `alone`. The queue keeps later tests from overtaking that."""
    shared = tmp_path_factory.getbasetemp().parent
    with (shared / "gpu-queue.lock").open("w") as queue, (shared / "gpu.lock").open("w") as gpu:
        fcntl.flock(queue, fcntl.LOCK_EX)
        fcntl.flock(gpu, fcntl.LOCK_EX if request.node.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(queue, fcntl.LOCK_UN)
        yield


@pytest.fixture
def gpu_device(site, tensorrt_python):
    return lambda python=tensorrt_python, **settings: site.device(backend="tensorrt", python=python, **settings)


@pytest.fixture
def bare_python(tmp_path, tensorrt_python):
    """As after a major upgrade: tensorrt, and neither pycuda nor NumPy."""
    bare = Interpreter(tmp_path / "bare", tensorrt_python, inherit=False)
    source = subprocess.check_output([tensorrt_python, "-c", "import tensorrt; print(tensorrt.__file__)"], text=True)
    (bare.packages / "tensorrt").symlink_to(Path(source.strip()).parent)
    return bare.python


@pytest.fixture
def binding_api_python(tmp_path, tensorrt_python):
    """The real TensorRT 8 with its newer calls removed, so that the runtime takes JetPack 4.6's way."""
    if subprocess.run([tensorrt_python, "-c", "import tensorrt; tensorrt.ICudaEngine.num_bindings"]).returncode:
        pytest.skip("this TensorRT has no binding API")
    old = Interpreter(tmp_path / "old", tensorrt_python)
    removed = (
        "t.ICudaEngine.num_io_tensors, t.IExecutionContext.execute_async_v3, t.IBuilderConfig.set_memory_pool_limit"
    )
    (old.packages / "without_tensor_api.pth").write_text(
        f"import tensorrt as t; exec('del {removed}' * hasattr(t.ICudaEngine, 'num_io_tensors'))\n"
    )
    return old.python
