"""Removes attention masks that hide nothing.

transformers makes one whenever it is traced. It would keep the back ends from their fast attention,
and, as every block reads it, the network from being cut between blocks.
"""

from torch import Tensor

from dfbnet.models.tracing.interpreter import Interpreter
from dfbnet.models.tracing.program import OperatorCall

_ATTENTION = "aten.scaled_dot_product_attention.default"
_MASK = 3


def without_idle_masks(network: Interpreter, example: Tensor) -> Interpreter:
    program = network.program
    from_images, idle = {program.input}, list[object]()
    masks = [step.args[_MASK] for step in program.steps if _has_mask(step)]
    for count, step in enumerate(program.steps, start=1):
        if step.reads & from_images:
            from_images.add(step.name)
        elif {"value": step.name} in masks and len(network.part(0, count)(example).unique()) == 1:
            idle.append({"value": step.name})

    needed, steps = {program.output}, []
    for step in reversed(program.steps):
        if step.name in needed:
            args = [None if _has_mask(step) and item in idle else item for item in step.args]
            steps.append(step.model_copy(update={"args": args}))
            needed |= steps[-1].reads
    shorter = program.model_copy(update={"steps": tuple(reversed(steps))})
    return Interpreter(shorter.part(0), network.state_dict())


def _has_mask(step: OperatorCall) -> bool:
    return step.operator == _ATTENTION and len(step.args) > _MASK
