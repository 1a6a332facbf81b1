"""The bundle's cascade as one would write it by hand, for a peer to serve."""

from typing import Any

import numpy as np

from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.pixels import Pixels
from rivals.main_stream import Network, arguments


class Cascade(Network):
    def __init__(self) -> None:
        bundle = Bundle.open(arguments()[0])
        super().__init__(bundle.manifest)
        self._segments = [
            (graph, cpu_session(bundle.path(graph.file_for(on_cpu=True)), threads=1))
            for graph in bundle.manifest.segments
        ]

    def scores(self, images: list[Pixels]) -> Any:
        values, waiting = np.stack(images), np.arange(len(images))
        shape = (len(images), len(self.manifest.labels))
        answers, total = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        for (graph, session), bar in zip(self._segments, self.manifest.thresholds, strict=True):
            wanted = [item.name for item in (graph.scores, graph.features) if item]
            scores, *features = session.run(wanted, {graph.input.name: values})
            answers[waiting] = scores
            total[waiting] += scores
            unsure = scores.max(axis=1) <= bar
            waiting = waiting[unsure]
            if not (len(waiting) and features):
                break
            values = features[0][unsure]
        answers[waiting] = total[waiting] / len(self._segments)
        return answers
