"""A job on Ray Data, with an actor for each GPU. It needs the `ray` extra.

Only names go out and only outcomes come back: each actor reads and decodes for itself. The journal
stays with this process, so a task that Ray runs again on another node adds no second row.
"""

import logging
import pickle
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray
from filelock import FileLock

from dfbnet.engines.bundle.bundle import MANIFEST, Bundle, readable_manifest
from dfbnet.engines.bundle.files import cache_folder, write_atomically
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.jobs.auditing import Auditing, Policy
from dfbnet.engines.jobs.bound.pacer import Pace
from dfbnet.engines.jobs.labeller import LabelSettings, Work
from dfbnet.engines.jobs.local_labeller import LocalLabeller
from dfbnet.engines.jobs.outcomes import Assignment, Extent, Outcome
from dfbnet.engines.model import Model

log = logging.getLogger(__name__)

# Files in a task, which is the most that a lost actor has to repeat. A shard is a task by itself.
_TASK_ON_GPU, _TASK_ON_CPU = 2048, 64
# Ray Data plans a whole data set before it starts, and starts its actors anew for each. So the
# work goes in rounds, each of what has been listed by then.
_TASKS_IN_A_ROUND, _LISTING_SECONDS = 4096, 5
_NOTHING = Extent()


@dataclass(frozen=True)
class _ShippedBundle:
    """The nodes need no disk in common."""

    folder: Path
    manifest: Manifest
    # By name, in Ray's object store.
    files: dict[str, Any]

    def on_this_node(self) -> Path:
        # If this node has the same bundle, it may have its engines too.
        if readable_manifest(self.folder / MANIFEST) == self.manifest:
            return self.folder
        folder = cache_folder() / "shipped" / self.manifest.version
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if readable_manifest(folder / MANIFEST) != self.manifest:
                for name, content in self.files.items():
                    write_atomically(folder / name, ray.get(content))
                write_atomically(folder / MANIFEST, self.manifest.model_dump_json().encode())
        return folder


class _Actor:
    def __init__(
        self,
        bundle: _ShippedBundle,
        options: dict[str, Any],
        settings: LabelSettings,
        policy: Policy = "fixed",
        extent: Extent = _NOTHING,
    ) -> None:
        self._policy, self._extent = policy, extent
        self._bundle, self._options, self._settings = bundle, options, settings
        self._labeller: tuple[LocalLabeller, Auditing] | None = None
        self._lock = threading.Lock()

    def __call__(self, batch: Any) -> Any:
        result: list[Outcome] | DfbnetError
        try:
            labeller, auditing = self._opened()
            done = labeller.label((item for task in _unpacked(batch) for item in task), auditing)
            result = [outcome for outcomes in done for outcome in outcomes]
        except DfbnetError as error:
            # As a value, since Ray would bury an exception's message under tracebacks.
            result = type(error)(f"on the node {ray.util.get_node_ip_address()}, {error}")
        return _packed(result)

    def costs(self) -> Costs | None:
        return self._opened()[0].costs()

    def _opened(self) -> tuple[LocalLabeller, Auditing]:
        with self._lock:
            if self._labeller is None:
                model = Model.load(self._bundle.on_this_node(), **self._options)
                labeller = LocalLabeller(model, (), self._settings)
                self._labeller = labeller, labeller.auditing(self._policy, lambda: self._extent)
            return self._labeller


class RayLabeller:
    """On the cluster that `RAY_ADDRESS` names or that runs here, or else on a new local one."""

    def __init__(self, bundle: Bundle, options: dict[str, Any], settings: LabelSettings) -> None:
        """`options` are for `Model.load`."""
        # Ray's own bars and notes would drown ours.
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        try:
            # A new local cluster's dashboard would take seconds to start, and a port.
            ray.init(
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                ignore_reinit_error=True,
            )
        except (ConnectionError, ValueError) as error:
            raise DfbnetError(f"cannot reach the Ray cluster: {first_line(error)}") from error
        self._options, self._settings = options, settings
        files = {
            file.name: ray.put(bundle.path(file).read_bytes()) for file in bundle.manifest.files
        }
        self._bundle = _ShippedBundle(bundle.folder.resolve(), bundle.manifest, files)

    def process(self, work: Work, policy: Callable[[], Policy]) -> Generator[list[Outcome]]:
        try:
            yield from self._rounds(work, policy)
        except ray.exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise DfbnetError(
                f"Ray failed: {cause}. Every node needs this version of dfbnet. "
                "Progress is saved, and the same command resumes the job"
            ) from error

    def costs(self) -> Costs | None:
        if self._options["main_only"] or self._bundle.manifest.exits == 1:
            return None
        _, resources, arguments = self._plan()
        timing = ray.remote(lambda: _Actor(*arguments).costs()).options(**resources)
        costs: Costs | None = ray.get(timing.remote())
        return costs

    def close(self) -> None:
        ray.shutdown()

    def _rounds(self, work: Work, policy: Callable[[], Policy]) -> Iterator[list[Outcome]]:
        while work.has_more():
            work.wait_for_listing(_LISTING_SECONDS)
            count, resources, arguments = self._plan()
            size = _TASK_ON_GPU if resources["num_gpus"] else _TASK_ON_CPU
            tasks = islice(_tasks(work.take(wait=False), size), _TASKS_IN_A_ROUND)
            if not (blocks := [ray.put(_packed(task)) for task in tasks]):
                continue
            count = min(count, len(blocks))
            log.info("Ray runs %d tasks on %d actors", len(blocks), count)
            if isinstance(own := policy(), Pace):
                own = replace(own, machines=count)
            # The pool shrinks if a node is lost. A second call keeps the chain's queue full
            # while the first one's last images finish.
            actors = ray.data.ActorPoolStrategy(
                min_size=1,
                max_size=count,
                initial_size=count,
                max_tasks_in_flight_per_actor=2,
                max_concurrent_calls_per_actor=2,
                enable_true_multi_threading=True,
            )
            results = ray.data.from_arrow_refs(blocks).map_batches(
                _Actor,
                fn_constructor_args=(*arguments, own, work.extent()),
                # A row is a whole task. Ray refuses to give a GPU to batches of no stated size.
                batch_size=1,
                batch_format="pyarrow",
                compute=actors,
                **resources,
            )
            for batch in results.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            ):
                for result in _unpacked(batch):
                    if isinstance(result, DfbnetError):
                        raise result
                    yield result

    def _plan(self) -> tuple[int, dict[str, int], tuple[Any, ...]]:
        """How many actors fit in the cluster, the resources of each, and its arguments."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = [(node.get("CPU", 0), int(node["GPU"])) for node in nodes if node.get("GPU")]
        if gpus and self._options["device"] != "cpu":
            count, cores = sum(n for _, n in gpus), max(1, int(min(cpus / n for cpus, n in gpus)))
            # Ray shows an actor its own GPU alone, as number 0. Naming it rules out a fallback.
            place: dict[str, Any] = {"device": 0}
            resources = {"num_gpus": 1, "num_cpus": 0}
        else:
            if not (cpus := [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]):
                raise DfbnetError("the Ray cluster has no node with a CPU or a GPU to work on")
            cores = min(cpus)
            count = sum(own // cores for own in cpus)
            place = {"device": "cpu", "threads": self._options["threads"] or cores}
            resources = {"num_gpus": 0, "num_cpus": cores}
        settings = replace(self._settings, cores=cores)
        return count, resources, (self._bundle, self._options | place, settings)


def _tasks(assignments: Iterable[Assignment], size: int) -> Iterator[list[Assignment]]:
    """Reads no assignment ahead, so the caller may stop after any task."""
    task: list[Assignment] = []
    for item in assignments:
        task.append(item)
        if len(task) == size or item.file.kind == "archive":
            yield task
            task = []
    if task:
        yield task


def _packed(value: object) -> Any:
    return pa.table({"pickled": pa.array([pickle.dumps(value)], pa.large_binary())})


def _unpacked(table: Any) -> Iterator[Any]:
    return map(pickle.loads, table["pickled"].to_pylist())
