"""`--expect`: the model must give the user's own answers, with the preprocessing that they show."""

import logging
import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from dfbnet.engines.bundle.model_metadata import Preprocessing
from dfbnet.engines.errors import DfbnetError, ImageError
from dfbnet.engines.images.decoder_pool import decode_files
from dfbnet.export.optimizer.preprocessing.expected_answers import read_expectations
from dfbnet.export.optimizer.preprocessing.expected_images import locate_images
from dfbnet.export.optimizer.preprocessing.search import ExpectedAnswer, PreprocessingSearch
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.models.loaders.preprocessing_options import (
    PreprocessingOptions,
    as_options,
    differing_options,
)

log = logging.getLogger(__name__)

_MAX_ROWS = 1000
# Near a tie, another decoder or another GPU is enough to change an answer.
_ONE_STRAY_IN = 200
# TensorFlow resizes in floats, and we round to whole levels. No preprocessing option fixes that.
_NEAR_TIES = 0.02
# Fewer could match by chance a preprocessing that is not even close.
_FEWEST_ROWS = 20


def check_expected(teacher: Teacher, settings: OptimizerSettings) -> tuple[int, int] | None:
    if settings.expect is None:
        return None
    answers = read_expectations(settings.expect, teacher.metadata)
    names = list(answers)[:: math.ceil(len(answers) / _MAX_ROWS)]
    with TemporaryDirectory(prefix="dfbnet-expect-") as scratch:
        images = locate_images(names, settings.expect, settings.source, Path(scratch))
        expected = [ExpectedAnswer(images[name], answers[name]) for name in names]
        decoded = decode_files([item.image for item in expected], teacher.preprocessing)
        for name, result in zip(names, chain.from_iterable(decoded), strict=True):
            if isinstance(result, ImageError):
                raise DfbnetError(f"{settings.expect} names {name!r}: {result}")
        return check_answers(teacher, expected, PreprocessingOptions.of(settings))


def check_answers(
    teacher: Teacher, expected: Sequence[ExpectedAnswer], options: PreprocessingOptions
) -> tuple[int, int]:
    """Returns how many answers differ, and of how many.

    `teacher` adopts the preprocessing that is found, among those that `options` allow.
    """
    search = PreprocessingSearch(teacher, expected)
    own, count = teacher.preprocessing, len(expected)
    allowed = max(count // _ONE_STRAY_IN, count >= 50)
    differing = search.differing(own, "Checking against --expect")
    is_known = teacher.model.has_known_preprocessing
    found = own if is_known and differing <= allowed else search.closest(own, options)
    if search.differing(found) > allowed:
        problem = f"{differing} of {count} answers differ from those of --expect"
        best = search.closest(own, PreprocessingOptions())
        if (fewest := search.differing(best)) <= allowed:
            raise DfbnetError(
                f"{problem}. With these options instead of yours, {fewest} differ: "
                f"{as_options(best)}"
            )
        if search.differing(found) > _NEAR_TIES * count or not search.has_only_near_ties(found):
            tags = "--tag-threshold, whether every tag is listed, "
            raise DfbnetError(
                f"{problem}, and no usual preprocessing fixes that; check the weights, "
                f"{tags * teacher.metadata.task.is_multi_label}--size, the order of --labels, and "
                "whether your pipeline applies EXIF rotation and puts transparent images on white. "
                f"With the closest options, {fewest} differ: {as_options(best)}"
            )
    if found != own or not is_known:
        _require_evidence(search, found, options, count)
        log.info("Preprocessing, found from --expect: %s", as_options(found))
        teacher.use_preprocessing(found)
    return search.differing(found), count


def _require_evidence(
    search: PreprocessingSearch, found: Preprocessing, options: PreprocessingOptions, count: int
) -> None:
    if count < _FEWEST_ROWS:
        raise DfbnetError(
            f"--expect has the answers for {count} images, and finding the preprocessing takes at "
            f"least {_FEWEST_ROWS}. Add more, or state it; these fit {as_options(found)}"
        )
    if other := search.as_good_as(found, options):
        raise DfbnetError(
            f"the {count} answers of --expect fit both {differing_options(found, other)} and "
            f"{differing_options(other, found)}. Add the options that are yours, or the answers "
            "for more images, of every class and shape"
        )
