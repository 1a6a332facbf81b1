"""Which row of a buffer holds each image's features. It touches no tensor.

One segment writes its batch to the *front* of the buffer, and the next reads its own batch from
there. Rows that are in the way of either are parked in the slots behind the front.
"""

from collections.abc import Hashable, Iterable
from typing import Generic, TypeVar

from dfbnet.engines.runtime.interfaces import Moves

Item = TypeVar("Item", bound=Hashable)


class Placement(Generic[Item]):
    def __init__(self, front: int, parking: int) -> None:
        self._parking = range(front, front + parking)
        self.clear()

    def clear(self) -> None:
        self._in_front: dict[Item, int] = {}
        self._parked: dict[Item, int] = {}
        # A stack, so that the same few pages are used again and again.
        self._free = [*reversed(self._parking)]

    def write(self, batch: list[Item]) -> Moves:
        """Gives the front to this batch. Returns the moves that must come first."""
        moves = self._park([*self._in_front]) if self._in_front else ()
        self._in_front = {item: row for row, item in enumerate(batch)}
        return moves

    def read(self, batch: list[Item]) -> tuple[Moves, Moves]:
        """Takes this batch out, and sorts it as it will lie after the two rounds of moves.

        The first round parks the others that lie where it must go, and the second fills the holes.
        """
        count, in_front = len(batch), self._in_front
        if count == len(in_front) and all(in_front.get(item) == n for n, item in enumerate(batch)):
            in_front.clear()
            return (), ()
        lying = {in_front.pop(item): item for item in batch if item in in_front}
        parking = self._park([item for item, row in in_front.items() if row < count])
        if len(lying) < count:
            unparked = {self._parked.pop(item): item for item in batch if item in self._parked}
            self._free += unparked
            lying |= unparked
        holes = (row for row in range(count) if row not in lying)
        filling = [(next(holes), row) for row in sorted(lying) if row >= count]
        lying |= {hole: lying[row] for hole, row in filling}
        batch[:] = [lying[row] for row in range(count)]
        return parking, filling

    def remove(self, items: Iterable[Item]) -> None:
        for item in items:
            if self._in_front.pop(item, None) is None:
                self._free.append(self._parked.pop(item))

    def _park(self, items: list[Item]) -> Moves:
        slots = {item: self._free.pop() for item in items}
        self._parked |= slots
        return [(slot, self._in_front.pop(item)) for item, slot in slots.items()]
