"""How a worker's images reach the owner: as pixels, or as the JPEG files that a GPU will decode."""

from collections.abc import Callable, Sequence

import numpy as np
from msgspec.structs import replace

from dfbnet.engines.images.jpeg import Jpeg, Prepared
from dfbnet.engines.images.pixels import Pixels
from dfbnet.server.settings import Limits
from dfbnet.server.workers.messages import JpegSlot
from dfbnet.server.workers.slots import Slots


class ImageSlots:
    def __init__(self, limits: Limits, descriptors: Sequence[int | None] = (None, None)) -> None:
        # Separate, since all the pixels' memory is pinned, and JPEG files can take much more.
        self._pixels, self._files = (Slots(limits, descriptor) for descriptor in descriptors)
        self.descriptors = self._pixels.descriptor, self._files.descriptor

    def write(self, images: Sequence[Prepared]) -> tuple[list[int | JpegSlot], Callable[[], None]]:
        """In the worker. Returns where the images are, and the function that frees their slots."""
        taken: list[tuple[Slots, int, int]] = []

        def put(slots: Slots, data: Pixels, size: int) -> int:
            taken.append((slots, slot := slots.take(size), size))
            slots.pixels(slot, data.shape)[:] = data
            return slot

        def place(image: Prepared) -> int | JpegSlot:
            if not isinstance(image, Jpeg):
                return put(self._pixels, image, image.size)
            data = np.frombuffer(image.content, np.uint8)
            # Rounded up to a power of two, so that a freed slot is soon reused.
            slot = put(self._files, data, 1 << data.size.bit_length())
            return JpegSlot(slot, data.size, replace(image, content=b""))

        def free() -> None:
            for slots, slot, size in taken:
                slots.free(slot, size)

        try:
            return [*map(place, images)], free
        except BaseException:
            free()
            raise

    def read(self, place: int | JpegSlot, shape: tuple[int, ...]) -> Prepared:
        """In the owner."""
        if isinstance(place, int):
            return self._pixels.pixels(place, shape)
        return replace(
            place.header, content=self._files.pixels(place.slot, (place.size,)).tobytes()
        )

    def close(self) -> None:
        self._pixels.close()
        self._files.close()
