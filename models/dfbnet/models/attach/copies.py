"""Bodies that are cheap copies of the model itself.

What a small network leaves is mostly the images on which the model is in doubt. No other network
can foresee those answers, but a copy shares the doubt.
"""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.attach.borrowed import smaller, split_off_head, whole_at
from dfbnet.models.attach.candidate import Body, in_int8
from dfbnet.models.attach.teacher import Teacher
from dfbnet.models.attach.token_merging import with_merged_tokens
from dfbnet.models.tracing.capture import capture
from dfbnet.models.tracing.interpreter import Interpreter

log = logging.getLogger(__name__)

_WHOLE = "the model"
MODEL_IN_INT8 = f"{_WHOLE} in int8"
_RESOLUTION = 5 / 7
_LOWER_RESOLUTIONS = (4 / 7, 3 / 7)


def copied_bodies(teacher: Teacher, int8: bool, cheapest_too: bool) -> Iterator[Body]:
    """With `cheapest_too`, also copies that could stand in for a small network, as a first exit.

    With `int8`, each comes both ways: on a card, int8 may be the slower.
    """
    model = teacher.model
    if int8:
        yield in_int8(Body(_WHOLE, *split_off_head(teacher, teacher.network)))

    def merged() -> Interpreter:
        return capture(with_merged_tokens(model.network), teacher.example, model.name)

    makers: dict[str, Callable[[], Interpreter]] = {"with merged tokens": merged}
    for share in (_RESOLUTION, *(_LOWER_RESOLUTIONS if cheapest_too else ())):
        size = smaller(teacher.preprocessing.cut, share)
        makers[f"at {size[0]} pixels"] = partial(whole_at, teacher, model, size)
    for how, make in makers.items():
        try:
            copy = teacher.with_logits(make())
        except (DfbnetError, AssertionError) as error:
            log.debug("No copy %s: %s", how, first_line(error))
            continue
        copy.share_weights_with(teacher.network)
        yield (body := Body(f"{_WHOLE} {how}", *split_off_head(teacher, copy)))
        if int8:
            yield in_int8(body)
