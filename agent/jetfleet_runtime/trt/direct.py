"""A request whose tensors the GPU copies straight from and to the client's shared memory."""

from typing import TYPE_CHECKING, Any, Optional

from jetfleet_client.wire import CANDIDATES, Layout, byte_count
from jetfleet_runtime.backend import Bound, Picture, Place, Tensors
from jetfleet_runtime.cuda.kernels import COUNT, describe, table_size

if TYPE_CHECKING:
    from jetfleet_runtime.trt.runner import TensorRtRunner

USUAL_CANDIDATES = 400  # so many are fetched before their number is known; any more cost a second copy


class Direct(Bound):
    direct = True
    _runner: "TensorRtRunner"

    def __init__(
        self, runner: "TensorRtRunner", inputs: Tensors, place: Place, picture: Optional[Picture], layout: Layout
    ) -> None:
        super().__init__(runner, inputs, place, picture)
        self._cuda, self._shapes = runner.cuda, runner.shapes_of(picture.inputs if picture else inputs)
        self._table: Optional[str] = None
        sources, targets = dict(runner.buffers), runner.buffers
        if picture:
            layout = self._add_kernels(picture, layout)
            sources[CANDIDATES], targets = runner.kernels.candidates, {picture.input: runner.kernels.frame}
        self._whole = place(layout)
        self.outputs = dict(self._whole)
        self._uploads = [self._copy(targets[name], tensor.data) for name, tensor in inputs.items() if len(tensor.data)]
        self._downloads = [
            self._copy(sources[name], t.data[: self._bytes_of(USUAL_CANDIDATES)] if name == CANDIDATES else t.data)
            for name, t in self._whole.items()
            if len(t.data)
        ]

    def run(self) -> None:
        self._cuda.enter()
        self._runner.select(self._picture.inputs if self._picture else self._inputs)
        self._enqueue()
        self._cuda.synchronize()
        self._collect()

    def start(self) -> bool:
        if not self._runner.has_graph(self._shapes, self._picture):  # TensorRT's own launch can wait for the GPU
            return False
        self._cuda.enter()
        self._enqueue()
        return True

    def finished(self) -> bool:
        if not self._cuda.idle():
            return False
        self._collect()
        return True

    def _add_kernels(self, picture: Picture, layout: Layout) -> Layout:
        """Prepare the kernels' job. Return the layout with the candidates in place of their table."""
        runner, table, frame = self._runner, picture.table, self._inputs[picture.input]
        dtype = runner.output_types.get(table.output, "") if table else ""
        size = table_size(table, dtype, runner.output_shapes.get(table.output, ())) if table else None
        self._job = describe(picture, frame, runner.input_types[picture.input], size, dtype)
        runner.kernels.frame.reserve(len(frame.data))
        if not (table and size):
            return layout
        self._table, shape = table.output, (size[0] + 1, size[1] + 1)
        runner.kernels.candidates.reserve(byte_count("float32", shape))
        return [*(spec for spec in layout if spec[0] != table.output), (CANDIDATES, "float32", shape)]

    def _copy(self, buffer: Any, memory: memoryview) -> Any:
        return buffer, self._cuda.borrow(memory), len(memory)

    def _bytes_of(self, count: int) -> int:
        return 4 * (count + 1) * self._whole[CANDIDATES].shape[1]

    def _enqueue(self) -> None:
        runner, cuda, picture = self._runner, self._cuda, self._picture
        try:
            for buffer, host, size in self._uploads:
                cuda.upload(buffer.device, host, size)
            if picture:
                kernels = runner.kernels
                picked = (runner.buffers[self._table], kernels.candidates) if self._table else ()
                kernels.send_job(self._job, *[b.device.address for b in (runner.buffers[picture.input], *picked)])
            runner.launch(picture)
            for buffer, host, size in self._downloads:
                cuda.download(host, buffer.device, size)
        except Exception:
            cuda.synchronize()  # or a copy could still be using the client's memory
            raise

    def _collect(self) -> None:
        if self._table is None:
            return
        whole = self._whole[CANDIDATES]
        count = COUNT.unpack_from(whole.data)[0]
        used = whole.data[: self._bytes_of(count)]
        if count > USUAL_CANDIDATES:
            self._cuda.download(self._cuda.borrow(used), self._runner.kernels.candidates.device, len(used))
            self._cuda.synchronize()
        self.outputs[CANDIDATES] = whole._replace(shape=(count + 1, whole.shape[1]), data=used)
