"""The first step, which no back end changes: the user's model, the goal and the sample."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from dfbnet.engines.bundle.certificate import Resizing
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.cli.options import decode_on_with
from dfbnet.engines.images.jpeg import DecodeOn
from dfbnet.export.optimizer.costs import CostSource
from dfbnet.export.optimizer.pixel_store import PixelStore
from dfbnet.export.optimizer.preprocessing.expect_check import check_expected
from dfbnet.export.optimizer.preprocessing.processor_check import check_processor
from dfbnet.export.optimizer.sample import Sample, read_sample
from dfbnet.export.optimizer.scores import ServedScores
from dfbnet.export.optimizer.settings import OptimizerSettings
from dfbnet.export.optimizer.teacher import Teacher
from dfbnet.export.optimizer.work_folder import WorkFolder, work_folder
from dfbnet.export.target import needing_memory_on
from dfbnet.models.loaders.preprocessing_options import PreprocessingOptions


@dataclass(frozen=True)
class Inputs:
    settings: OptimizerSettings
    work: WorkFolder
    teacher: Teacher
    goal: Goal
    sample: Sample
    pixels: PixelStore
    # What the caller knows already. Without them, the back end times and scores everything.
    given_costs: CostSource | None
    served_scores: ServedScores | None

    @property
    def decode_on(self) -> DecodeOn:
        return decode_on_with(self.settings.exact_resize, self.settings.decode_on)


@contextmanager
def open_inputs(
    settings: OptimizerSettings,
    gpu: int | None,
    *,
    exact_resize: bool = False,
    given_costs: CostSource | None = None,
    served_scores: ServedScores | None = None,
) -> Iterator[Inputs]:
    assert settings.data is not None
    resizing: Resizing = "exact" if exact_resize or settings.exact_resize else "quick"
    with work_folder(settings.out, settings.keep_scores) as work:
        teacher = load_teacher(settings, gpu)
        goal = Goal.for_task(
            teacher.metadata.task,
            settings.max_disagreement,
            settings.min_recall,
            settings.confidence,
        )
        sample = read_sample(settings.data, teacher.preprocessing, resizing, settings.max_images)
        check_processor(teacher, PreprocessingOptions.of(settings), sample.images.paths)
        with closing(PixelStore(sample.images, work.scratch)) as pixels:
            yield Inputs(settings, work, teacher, goal, sample, pixels, given_costs, served_scores)


def load_teacher(settings: OptimizerSettings, gpu: int | None) -> Teacher:
    """With the preprocessing that gives the answers of `--expect`, if there are any."""
    teacher = Teacher.load(settings, gpu)
    with needing_memory_on(gpu):
        teacher.expected_answers = check_expected(teacher, settings)
    return teacher
