"""From a model and its traffic to a checkpoint with exits."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from dfbnet.engines.bundle.card import ModelCard
from dfbnet.engines.calibration.certify import Goal
from dfbnet.engines.errors import DfbnetError
from dfbnet.models.attach.borrowed import borrowed_bodies
from dfbnet.models.attach.candidate import Bench, Body, BranchCandidate, Outputs, TimedBody, in_int8
from dfbnet.models.attach.copies import copied_bodies
from dfbnet.models.attach.forks import Fork, Tapped, multiply_adds, pooled_body
from dfbnet.models.attach.int8_alone import Int8Alone
from dfbnet.models.attach.plan import Plan, rank_plans
from dfbnet.models.attach.search import SearchResult, search
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.attach.traffic import Traffic
from dfbnet.models.attach.trained import BranchTrainer
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.sources.pretrained import Pretrained
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import uses_onnx

log = logging.getLogger(__name__)

# As shares of the main stream's time. Under the first, a body is not worth making cheaper. Over
# the second, it could not pay even if it answered nearly every image.
_CHEAP_ENOUGH, _TOO_DEAR = 0.1, 0.8
# With fewer images, a branch that starts from nothing is no match for a pretrained one.
_IMAGES_FOR_NEW_BRANCHES = 10_000
# A trained branch is judged on few images, so it must win by this much.
_CLEAR_GAIN = 1.1


@dataclass(frozen=True)
class Attached:
    # None if nothing is cheap enough to try.
    plan: Plan | None
    # Each candidate alone.
    tried: list[Plan]
    used_images: int
    int8_alone: Int8Alone | None = None


def find_exits(
    teacher: Teacher,
    tapped: Tapped,
    traffic: Traffic,
    small_networks: Sequence[Pretrained],
    bench: Bench,
    goal: Goal,
    epochs: int,
) -> Attached:
    """`tapped` is the bench's main stream."""
    forks = tapped.forks
    main, *pooled = _main_outputs(teacher, tapped, bench)
    time = partial(_time, teacher, bench)
    timed = [
        *(timed for small in small_networks for timed in _borrowed(teacher, bench, small)),
        *_tried(teacher, bench, copied_bodies(teacher, bench.offers_int8, not small_networks)),
        *(replace(time(pooled_body(f)), outputs=own) for f, own in zip(forks, pooled, strict=True)),
    ]
    if not (bodies := [item for item in timed if _may_pay(item, timed)]):
        return Attached(None, [], 0)
    grows = bool(forks) and (not small_networks or len(traffic.images) >= _IMAGES_FOR_NEW_BRANCHES)
    found = search(bodies, main, len(traffic.images), goal, use_half=grows)
    trainer = BranchTrainer(teacher, traffic.first(len(found.targets)), found.targets, time)
    with torch.random.fork_rng([teacher.device] if teacher.device.type == "cuda" else []):
        torch.manual_seed(0)
        trained = list(_trained(trainer, found.plans[0], forks if grows else [], epochs))
    singles = [Plan.of([item], found.targets.classes, found.changed) for item in trained]
    plan = _defend(found, trained)
    if int8_alone := Int8Alone.among(timed, found.targets):
        plan = int8_alone.unless_beaten_by(plan, found.changed)
    return Attached(plan, found.singles + singles, len(found.targets), int8_alone)


@torch.no_grad()
def assemble(
    teacher: Teacher, branches: Sequence[BranchCandidate], card: ModelCard, seen: tuple[int, ...]
) -> Checkpoint:
    """The last stage is the rest of the model, with its own classifier."""
    main = teacher.network
    end = len(main.program.steps)
    cuts = [0, *(item.timed.body.fork for item in branches), end]
    stages = [main.part(start, stop) for start, stop in pairwise(cuts)]
    heads, features = [], teacher.example
    for stage, item in zip(stages, branches, strict=False):
        features = stage(features)
        branch = nn.Sequential(item.timed.body.network, item.head())
        heads.append(capture(branch, features, item.description))
        heads[-1].share_weights_with(main)
    int8_exits = tuple(n for n, item in enumerate(branches, start=1) if item.timed.body.int8)
    return Checkpoint.of_captured(card, stages, [*heads, main.part(end)], seen, int8_exits)


@torch.no_grad()
def _main_outputs(teacher: Teacher, tapped: Tapped, bench: Bench) -> list[Outputs]:
    """The logits, and then each fork's pooled features."""
    widths = [part.shape[1] for part in tapped.parts(teacher.example)]

    def part(index: int, count: int) -> Iterator[Tensor]:
        # A copy, so that no one holds on to the other columns.
        return (rows.split(widths, dim=1)[index].clone() for rows in bench.main_outputs(count))

    return [partial(part, index) for index in range(len(widths))]


def _time(teacher: Teacher, bench: Bench, body: Body) -> TimedBody:
    trunk = teacher.network.part(0, body.fork)
    cost, outputs = bench.measure(nn.Sequential(trunk, body.network), body.description, body.int8)
    log.info("Timed %s: %.0f%% of the model's time", body.description, 100 * cost)
    if not body.fork:
        return TimedBody(body, outputs, cost)
    # The trunk is not the branch's cost: an image that goes on needs it anyway.
    own = multiply_adds(body.network, trunk(teacher.example))
    own /= own + multiply_adds(trunk, teacher.example)
    return TimedBody(body, outputs, cost * own, cost * (1 - own))


def _borrowed(teacher: Teacher, bench: Bench, small: Pretrained) -> Iterator[TimedBody]:
    """At ever lower resolutions, each also in int8, until it is cheap enough."""
    for body in borrowed_bodies(teacher, small):
        yield (timed := _time(teacher, bench, body))
        if timed.cost < _CHEAP_ENOUGH:
            return
        if bench.offers_int8 and timed.cost < 2 * _TOO_DEAR:
            yield from (quantised := list(_tried(teacher, bench, [in_int8(body)])))
            if any(item.cost < _CHEAP_ENOUGH for item in quantised):
                return


def _tried(teacher: Teacher, bench: Bench, bodies: Iterable[Body]) -> Iterator[TimedBody]:
    """For bodies of our own devising, whose failure is no reason to give up the others."""
    for body in bodies:
        try:
            yield _time(teacher, bench, body)
        except DfbnetError as error:
            log.warning("Not trying %s: %s", body.description, error)


def _may_pay(timed: TimedBody, others: Sequence[TimedBody]) -> bool:
    """Rounding only loses answers, so a body in int8 must be faster than the same in floats."""
    same = (other for other in others if other.body.network is timed.body.network)
    return timed.cost < _TOO_DEAR and not any(
        timed.body.int8 and not other.body.int8 and other.cost <= timed.cost for other in same
    )


def _trained(
    trainer: BranchTrainer, best: Plan, forks: Sequence[Fork], epochs: int
) -> Iterator[BranchCandidate]:
    # Where even a fitted head did not help, there is too little to learn from.
    fitted = (item.timed for item in best.branches if item.learns)
    tunable = (t for t in fitted if t.body.is_borrowed and not uses_onnx(t.body.network))
    if frozen := next(tunable, None):
        yield trainer.fine_tune(frozen)
    for fork in forks:
        yield trainer.grow(fork, epochs)


def _defend(found: SearchResult, trained: Sequence[BranchCandidate]) -> Plan:
    """The best plan so far, unless a trained branch beats it on the images that all held out."""
    best = found.plans[0]
    if not trained:
        return best
    wanted = found.targets.classes[-len(trained[0].answers) :]
    to_beat = rank_plans(best.branches, wanted, found.changed)[0].speedup
    rival = rank_plans([*best.branches, *trained], wanted, found.changed)[0]
    return rival if rival.speedup > _CLEAR_GAIN * to_beat else best
