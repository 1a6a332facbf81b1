"""The bundle's cascade as one would write it by hand, for a peer to serve."""

from typing import Any

import numpy as np

from baselines.full_model import PeerModel, arguments
from dfbnet.engines.backends.ort import cpu_session
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.images.pixels import Pixels
from dfbnet.engines.runtime.task import Earlier
from dfbnet.engines.runtime.tasks import task_of


class Cascade(PeerModel):
    def __init__(self) -> None:
        bundle = Bundle.open(arguments()[0])
        super().__init__(bundle.manifest)
        self._task = task_of(bundle.manifest)
        self._segments = [
            (graph, cpu_session(bundle.path(graph.file_for(on_cpu=True)), threads=1))
            for graph in bundle.manifest.segments
        ]

    def scores(self, images: list[Pixels]) -> Any:
        values, waiting = np.stack(images), np.arange(len(images))
        shape = (len(images), self.manifest.score_count)
        answers, total = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        earlier: Earlier = None
        for index, (graph, session) in enumerate(self._segments):
            wanted = [item.name for item in (graph.scores, graph.features) if item]
            scores, *features = session.run(wanted, {graph.input.name: values})
            answers[waiting] = scores
            total[waiting] += scores
            gates = self._task.gate_at(scores, index, not features, earlier)
            unsure = gates <= self.manifest.thresholds[index]
            waiting = waiting[unsure]
            if not (len(waiting) and features):
                break
            values, earlier = features[0][unsure], (scores[unsure].argmax(axis=1), gates[unsure])
        answers[waiting] = total[waiting] / len(self._segments)
        return answers
