"""The measuring half of benchmarks.serving. It runs under the system Python, as an application would."""

import ctypes
import http.client
import json
import select
import sys
import time
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "agent"))
from jetfleet_client import Client, InferenceError

ROUNDS, RUNS, ROUND_S = 10, 100, 0.4
FRAME_GAP_S = 0.004


def on_the_gpu(plan, name, source):
    """The floor: pinned buffers and one CUDA graph, in this process. And Polygraphy, on the same engine."""
    import pycuda.driver as cuda
    import tensorrt as trt
    from polygraphy.backend.trt import TrtRunner
    from polygraphy.logger import G_LOGGER

    G_LOGGER.module_severity = G_LOGGER.ERROR
    cuda.init()
    cuda.Device(0).retain_primary_context().push()
    runtime = trt.Runtime(trt.Logger(trt.Logger.ERROR))
    engine = runtime.deserialize_cuda_engine(Path(plan).read_bytes())
    context, stream, names = engine.create_execution_context(), cuda.Stream(), (name, "logits")
    hosts = [cuda.pagelocked_empty(tuple(engine.get_tensor_shape(tensor)), np.float32) for tensor in names]
    devices = [cuda.mem_alloc(host.nbytes) for host in hosts]
    for index, tensor in enumerate(names):
        context.set_tensor_address(tensor, int(devices[index]))
    library, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(stream.handle)
    graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    context.execute_async_v3(stream.handle)
    stream.synchronize()
    library.cuStreamBeginCapture_v2(handle, 1)
    cuda.memcpy_htod_async(devices[0], hosts[0], stream)
    context.execute_async_v3(stream.handle)
    cuda.memcpy_dtoh_async(hosts[1], devices[1], stream)
    library.cuStreamEndCapture(handle, ctypes.byref(graph))
    assert library.cuGraphInstantiateWithFlags(ctypes.byref(executable), graph, ctypes.c_ulonglong(0)) == 0

    def floor(keep_alive=(runtime, context, devices)):
        hosts[0][...] = source
        library.cuGraphLaunch(executable, handle)
        stream.synchronize()
        return hosts[1]

    runner = TrtRunner(engine)
    runner.activate()
    return {"floor": floor, "Polygraphy": lambda: runner.infer({name: source})["logits"]}


def on_the_cpu(plan, name, source):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # as the serving process has it
    session = onnxruntime.InferenceSession(plan, options, providers=["CPUExecutionProvider"])
    return {"bare session": lambda: session.run(None, {name: source})[0]}


def over_http(url, model, name, source):
    described = {
        "name": name,
        "datatype": "FP32",
        "shape": source.shape,
        "parameters": {"binary_data_size": source.nbytes},
    }
    head = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
    connection, length = http.client.HTTPConnection(url[len("http://") :]), "Inference-Header-Content-Length"

    def ask():
        connection.request("POST", f"/v2/models/{model}/infer", head + source.tobytes(), {length: len(head)})
        response = connection.getresponse()
        return np.frombuffer(response.read(), np.float32, offset=int(response.headers[length]))

    return ask


def time_all(state, model, plan, url):
    client, sleeper = Client(state), Client(state, spin=False)
    session = client.session(model)
    [(name, buffer)] = session.inputs.items()
    source = buffer[...] = np.random.default_rng(0).normal(size=buffer.shape).astype(np.float32)
    with open(plan, "rb") as file:
        ways = (on_the_gpu if file.read(4)[1:] == b"trt" else on_the_cpu)(plan, name, source)
    first, floor = next(iter(ways.items()))
    ways["client"] = lambda: client.infer(model, {name: source})["logits"]
    ways["client, spin=False"] = lambda: sleeper.infer(model, {name: source})["logits"]
    ways["session, already filled"] = lambda: session.run()["logits"]
    ways["HTTP, binary"] = over_http(url, model, name, source)
    ways.update({f"{first}, between pauses": floor, "client, between pauses": ways["client"]})
    right, times = floor().ravel().copy(), {way: [] for way in ways}
    for way, ask in list(ways.items()) * ROUNDS:  # in turns, so that a change of clock speed meets all alike
        np.testing.assert_allclose(ask().ravel(), right, rtol=1e-3, atol=1e-3 * np.abs(right).max())
        deadline = time.perf_counter() + ROUND_S
        for _ in range(RUNS):
            if "pauses" in way:
                time.sleep(FRAME_GAP_S)
            start = time.perf_counter()
            ask()
            times[way].append(1e3 * (time.perf_counter() - start))
            if start > deadline:
                break
    times["inside the serving process"] = [client.infer(model, {name: source}).latency_ms for _ in range(RUNS)]
    return {way: np.percentile(values, (50, 99)).tolist() for way, values in times.items()}


def load(state, model, count):
    """So many requests; or with 0, until standard input ends."""
    client, answers, failures, longest, versions = Client(state, reconnect_for=0), 0, 0, 0.0, set()
    inputs = {spec["name"]: np.ones(spec["shape"], spec["dtype"]) for spec in client.models()[model]["inputs"]}
    client.infer(model, inputs)
    print(flush=True)
    while answers + failures < int(count) if int(count) else not select.select([sys.stdin], [], [], 0)[0]:
        start = time.perf_counter()
        try:
            versions.add(client.infer(model, inputs).version)
            answers += 1
        except InferenceError:
            failures += 1
        longest = max(longest, 1e3 * (time.perf_counter() - start))
    return answers, failures, longest, len(versions)


if __name__ == "__main__":
    print(json.dumps({"time": time_all, "load": load}[sys.argv[1]](*sys.argv[2:])), flush=True)
    ctypes.CDLL(None)._exit(0)  # pycuda aborts at an ordinary exit while its context is current
