"""What accepted requests hold of the queue, in all the processes of a server."""

from mmap import mmap

_IMAGES, _BYTES, _ACCEPTED, _COLUMNS = range(4)
ROW_BYTES = 8 * _COLUMNS


class QueueUsage:
    """Each process writes only its own row, so there is no lock for a killed one to keep.

    Two processes can take the last space at once, so each may exceed a limit by one request.
    """

    def __init__(self, memory: mmap | None = None, row: int = 0) -> None:
        cells = memoryview(memory or bytearray(ROW_BYTES)).cast("q")
        self._images, self._bytes, self._accepted = (
            cells[column::_COLUMNS] for column in (_IMAGES, _BYTES, _ACCEPTED)
        )
        self._row = row

    def held(self) -> tuple[int, int]:
        """Images and bytes. A request that is still uploading holds only its bytes so far."""
        return sum(self._images), sum(self._bytes)

    @property
    def own_bytes(self) -> int:
        return self._bytes[self._row]

    @property
    def accepted(self) -> int:
        return sum(self._accepted)

    def add(self, images: int, bytes_: int) -> None:
        self._images[self._row] += images
        self._bytes[self._row] += bytes_

    def note_accepted(self) -> None:
        self._accepted[self._row] += 1

    def release(self, row: int) -> None:
        """Frees all that a dead process held."""
        self._images[row] = self._bytes[row] = 0
