"""A GPU's clock, which only launches advance, each in proportion to its padded batch."""

from dfbnet.engines.backends.devices.cuda import CudaDevice
from dfbnet.engines.runtime.scheduler import MIN_WAIT, Scheduler


class GpuClock:
    def __init__(self, gpu, monkeypatch, row_seconds):
        """`row_seconds` is by the start of a graph's file name."""
        self.now, self._per_row = 0.0, 0
        record = CudaDevice.record

        def priced(device, launch, name):
            (seconds,) = (cost for start, cost in row_seconds.items() if name.startswith(start))
            recorded = record(device, launch, name)

            def run():
                gpu.stream(device.stream).enqueue(lambda: setattr(self, "_per_row", seconds))
                recorded()

            return run

        def note_launch(_, rows):
            self.now += self._per_row * len(rows)

        monkeypatch.setattr(gpu, "record_launch", note_launch)
        monkeypatch.setattr(CudaDevice, "record", priced)
        monkeypatch.setattr(CudaDevice, "clock", self)
        monkeypatch.setattr(Scheduler.__init__, "__defaults__", (MIN_WAIT, self))

    def __call__(self):
        return self.now
