"""Decides whether there is capacity for a request, before memory or time is spent on it."""

from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic, perf_counter
from typing import Self

from dfbnet.server.core.errors import OverloadedError
from dfbnet.server.core.queue_usage import QueueUsage
from dfbnet.server.settings import MIB, Limits

# The throughput is a moving average over about this many requests.
_WINDOW = 64
# The share of the deadline that the expected wait may take. The rest absorbs a wrong guess.
_MAX_WAIT_SHARE = 1 / 3
# A unit of work is one image, or decoding this many pixels.
_PIXELS_PER_UNIT = 250_000


class Admission:
    """For the event loop only. A request that is alone always fits, whatever its size."""

    def __init__(
        self,
        limits: Limits,
        queue: QueueUsage | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        self._max_images = limits.max_queue
        self._max_bytes = limits.max_queue_mib * MIB
        self._max_wait = _MAX_WAIT_SHARE * limits.deadline
        self.queue = queue or QueueUsage()
        self._clock = clock
        self._working = 0
        self._last_progress = 0.0
        # Decaying sums. They start as if fast requests had come before, so that one slow image
        # at the start does not cause refusals.
        self._seconds_spent = 0.0
        self._work_done = float(_WINDOW)
        self._pixels_decoded = 0
        # The work in one image of a typical request, which one outlier hardly moves.
        self._work_per_image = 1.0

    def admit(self, declared_bytes: int, reservation: "Reservation | None" = None) -> "Reservation":
        """`reservation` is for a request whose bytes have already come."""
        self._check_wait()
        reservation = reservation or Reservation(self)
        # No bytes are held before they arrive, or a few stalled uploads would fill the queue.
        self.check_capacity(reservation, 1, declared_bytes)
        self.queue.note_accepted()
        return reservation

    def check_capacity(self, reservation: "Reservation", images: int, bytes_: int) -> None:
        held_images, held_bytes = held = self.queue.held()
        is_full = held_images + images > self._max_images or held_bytes + bytes_ > self._max_bytes
        if is_full and held != (reservation.images, reservation.bytes):
            raise OverloadedError("the queue is full; try again shortly")

    def note_decoded(self, pixels: int) -> None:
        """From any thread. A count that is lost in a race only blurs the estimate."""
        self._pixels_decoded += pixels

    def working_on(self, images: int) -> "_Work":
        """Wraps decoding and inference, to measure the server's throughput."""
        self._check_wait()
        if not self._working:
            self._last_progress, self._pixels_decoded = self._clock(), 0
        self._working += images
        return _Work(self, images)

    def end_work(self, images: int, is_finished: bool) -> None:
        self._working -= images
        # The time of cancelled work is charged to the next request that finishes.
        if is_finished:
            now, images = self._clock(), images or 1
            self._seconds_spent += now - self._last_progress - self._seconds_spent / _WINDOW
            work = images + self._pixels_decoded / _PIXELS_PER_UNIT
            self._work_done += work - self._work_done / _WINDOW
            # A geometric mean, since the pixels may belong to another request's huge images.
            self._work_per_image *= (work / images / self._work_per_image) ** (1 / _WINDOW)
            self._last_progress, self._pixels_decoded = now, 0

    def _check_wait(self) -> None:
        """Without this, a long queue would fill with requests that all expire half done."""
        wait = self._working * self._work_per_image * self._seconds_spent / self._work_done
        if wait > self._max_wait:
            raise OverloadedError("too much work waits to meet the deadline; try again shortly")


@dataclass(slots=True)
class _Work:
    """Not a `contextmanager`, whose generator would slow every request."""

    admission: Admission
    images: int

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: object, *_: object) -> None:
        self.admission.end_work(self.images, error is None)


class Reservation:
    """What one request holds of the queue."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.since = perf_counter()
        self.images = 0
        self.bytes = 0

    def grow(self, images: int = 0, bytes_: int = 0) -> None:
        """Grows to at least these totals."""
        more_images = images - self.images if images > self.images else 0
        more_bytes = bytes_ - self.bytes if bytes_ > self.bytes else 0
        if more_images or more_bytes:
            self._admission.check_capacity(self, more_images, more_bytes)
            self._admission.queue.add(more_images, more_bytes)
            self.images += more_images
            self.bytes += more_bytes

    def hold_more(self, bytes_: int) -> None:
        """Counts memory that the request is about to take besides its body."""
        self.grow(bytes_=self.bytes + bytes_)

    def release(self) -> None:
        self._admission.queue.add(-self.images, -self.bytes)
        self.images = self.bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
