"""A request's images while the chain has them."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeAlias

from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoder_pool import countdown
from dfbnet.engines.images.jpeg import Prepared
from dfbnet.engines.prediction import Prediction
from dfbnet.engines.runtime.row import ImageRow, Route
from dfbnet.server.core.waiting import Mailbox

# A result for each image, or a fault of the whole request.
Outcome: TypeAlias = list[Prediction | DfbnetError] | Exception


class Pending:
    """Once every row has finished, it goes into the mailbox, whose handler calls `settle`."""

    __slots__ = ("_loop", "_mailbox", "_on_rows", "_unfinished", "rows")

    def __init__(
        self,
        images: Sequence[Prepared],
        route: Route,
        mailbox: Mailbox["Pending"],
        on_rows: Callable[[list[ImageRow]], None],
    ) -> None:
        self._loop, self._mailbox, self._on_rows = asyncio.get_running_loop(), mailbox, on_rows
        self._unfinished = countdown(len(images))
        self.rows = [route.row(image, self._reply) for image in images]

    def cancel(self) -> None:
        for row in self._take():
            row.unwanted = True

    def settle(self) -> None:
        if rows := self._take():
            self._on_rows(rows)

    def _take(self) -> list[ImageRow]:
        # Each row refers to this, and in a cycle their pixels would wait for the collector.
        rows, self.rows = self.rows, []
        return rows

    def _reply(self, _: ImageRow) -> None:
        if not next(self._unfinished):
            self._mailbox.put(self._loop, self)
