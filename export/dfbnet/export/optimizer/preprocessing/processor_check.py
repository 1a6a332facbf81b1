"""Checks that dfbnet's preprocessing gives the same answers as the model's own image processor."""

import logging
from collections.abc import Sequence

import torch
from PIL import Image

from dfbnet.engines.bundle.manifest import TOLERANCES
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.images.decoding import MAX_PIXELS, decode
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.runtime.task import gaps_from
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions, as_options
from dfbnet.models.loaders.pretrained import prepared
from dfbnet.models.synthetic import synthetic_images

log = logging.getLogger(__name__)

_IMAGES = 16
# A JPEG is decoded to at least this size. Both sides get the same pixels, so that is enough.
_LEAST_SIDE = 1024


@torch.no_grad()
def check_processor(
    teacher: Teacher, options: PreprocessingOptions, files: Sequence[ImageFile] = ()
) -> None:
    """A difference that the user asked for is reported, and any other is refused."""
    processor, name = teacher.model.processor, teacher.model.name
    preprocessing = teacher.preprocessing
    # The answers of the user's own pipeline outrank the processor.
    if processor is None or teacher.expected_answers:
        return
    own = PreprocessingOptions().over(**processor.fields)
    is_asked_for = options.is_whole or (processor.is_matched and preprocessing != own)
    if is_asked_for and preprocessing.cut != own.cut:
        return
    images = [_decoded(file) for file in files[:_IMAGES]]
    if not (images and processor.is_matched):
        # The next image may have a shape that those few lack.
        images += synthetic_images(preprocessing.size)
    unlike = [image for image in images if not processor.is_matched_by(preprocessing, image)]
    if not unlike:
        return
    changed, gap = 0, 0.0
    for image in unlike:
        pair = (processor.prepare(image), prepared(image, preprocessing))
        if pair[0].shape != pair[1].shape:
            changed, gap = changed + 1, 1
            continue
        scores = teacher.task.scores(teacher.network(torch.cat(pair))).numpy()
        theirs, ours = teacher.task.decide(scores)
        changed += bool(teacher.task.differ(ours, theirs))
        gap = max(gap, float(gaps_from(scores[1:], scores[:1], teacher.task.spec).max()))
    found = (
        f"on {len(images)} images, {changed} answers differ from those with its "
        f"{processor.name}, and scores by up to {gap:.2g}"
    )
    if is_asked_for or not (changed or gap > TOLERANCES["fp16"]):
        log.warning("%s gets other pixels than from its own processor: %s", name, found)
        return
    raise DfbnetError(
        f"dfbnet cannot prepare images as {name} does: {found}. If your pipeline does not use "
        "that processor, pass --expect with its answers, or state it in full with --mean, --std, "
        f"and --squash, --crop or --pad. The nearest is {as_options(preprocessing)}"
    )


def _decoded(file: ImageFile) -> Image.Image:
    return decode(file.read_bytes(), _LEAST_SIDE, MAX_PIXELS)
