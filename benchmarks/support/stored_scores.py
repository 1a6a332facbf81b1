"""A bundle's scores on real photos, kept in a file so that a benchmark can replay them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from dfbnet.engines import DfbnetError
from dfbnet.engines.bundle.model_metadata import ModelMetadata
from dfbnet.engines.evaluation.costs import Costs, measure_costs
from dfbnet.engines.images.source_file import ImageFile
from dfbnet.engines.model import Model
from dfbnet.engines.runtime.task import Classes, Floats, Scores
from dfbnet.engines.sources.sampling import shuffled_images
from dfbnet.engines.terminal import track

DataOption = Annotated[Path | None, typer.Option(help="Images that the exits did not learn from.")]
ScoresOption = Annotated[Path | None, typer.Option(help="An .npz file that keeps their scores.")]


def exit_scores(model: Model, paths: Sequence[ImageFile], kept: Path | None = None) -> Scores:
    """(exits, images, classes), without the files that cannot be read."""
    if kept and kept.exists():
        return np.asarray(np.load(kept)["scores"])
    rows = model.run_files(track(paths, "Scoring"), (1.0,) * len(model.thresholds))
    scores: Scores = np.stack([row.scores for row in rows if row.scores], axis=1)
    if kept:
        np.savez(kept, scores=scores)
    return scores


def real_scores(
    bundle: Path, data: Path | None, kept: Path | None
) -> tuple[ModelMetadata, Scores, Costs]:
    if not (data or (kept and kept.exists())):
        raise DfbnetError("a bundle needs --data, or --scores from an earlier run")
    with Model.load(bundle) as model, model.load_full_model() as full:
        costs = measure_costs(model, full, batch_size=1)
        scores = exit_scores(model, shuffled_images(data) if data else [], kept)
    return model.bundle.manifest, scores, costs


def traffic_shares(paths: Sequence[Path], scores: Scores, by_folder: list[float] | None) -> Floats:
    """For each image. By default they are equal."""
    if scores.shape[1] != len(paths):
        raise DfbnetError(f"there are scores for {scores.shape[1]} images, and {len(paths)} files")
    weights = np.ones(len(paths))
    if by_folder:
        folders = np.unique([path.parent.name for path in paths], return_inverse=True)[1]
        weights = (by_folder / np.bincount(folders))[folders]
    shares: Floats = weights / weights.sum()
    return shares


def with_another_images_exits(scores: Scores, *lenders: Classes) -> Scores:
    """Each image again for each of `lenders`. It looks to every early exit like its lender."""
    return np.hstack([scores, *(np.vstack([scores[:-1, own], scores[-1:]]) for own in lenders)])
