"""What the report opens with: the saving, the bound, and against what."""

import html
import re
from contextlib import closing

import numpy as np
import pytest

from dfbnet.engines.evaluation import report
from dfbnet.engines.evaluation.costs import Costs
from dfbnet.engines.evaluation.scored_images import score_images
from dfbnet.engines.evaluation.table import Table
from dfbnet.engines.model import Model
from helpers import add_flag, certify_by_hand, save_images

FIRST, LAST = (0, 0, 0), (1, 1, 0)


@pytest.fixture
def text_of(own_bundle, pixels, tmp_path, monkeypatch):
    """The words of the report on these thresholds, where exit 1 takes a quarter of the time."""
    monkeypatch.setattr(report, "_plot", lambda _: "")
    paths = sorted(save_images(pixels, tmp_path).glob("*.png"))

    def render(*sets, is_steady=True, **options):
        with closing((model := Model.load(own_bundle)).chain):
            sample = score_images(model, paths, None)
        table = Table.of(sets, sample, Costs(np.array([1, 2, 5, 5.0]), 4, is_steady))
        metadata, certificate = model.bundle.manifest, model.certificate
        page = report.render_report(table, metadata, certificate, "", own_bundle, **options)
        return " ".join(html.unescape(re.sub("<[^>]*>", "", page.partition("</h1>")[2])).split())

    return render


def test_certified_thresholds_open_with_the_saving_and_the_bound(own_bundle, text_of):
    certify_by_hand(own_bundle, FIRST, bound=0.99, observed=0.5)
    text = text_of(FIRST)
    assert text.startswith(
        "It saves 75% of the model's compute time. It runs 4.00\N{MULTIPLICATION SIGN} as fast as "
        "the same model with no early exits, called the full model. Certified: at most 99% of "
        "answers change, at 95% confidence, on images like those it was proved on "
        "(50.0% of 80 did). On these 60 images"
    )
    # Given as a flag, they would not follow a later certificate.
    assert text.endswith(f"are the bundle's defaults: dfbnet serve {own_bundle}")


def test_other_thresholds_do_not_claim_the_certificate(own_bundle, text_of):
    certify_by_hand(own_bundle, FIRST)
    text = text_of(LAST, FIRST)
    assert text.startswith("It saves nothing. It runs 0.80")
    assert "No bound is certified for these thresholds" in text
    assert "certificate, that at most 5% of answers change, is for 0,0,0" in text
    assert "Certified:" not in text


def test_with_no_certificate_it_says_how_to_get_one(own_bundle, text_of):
    text = text_of(FIRST)
    assert "No bound is certified for these thresholds. On these 60 images" in text
    assert f"dfbnet calibrate {own_bundle} --data" in text


def test_images_that_break_the_bound_or_a_recall_are_not_hidden(own_bundle, text_of, scores):
    early, _, full = scores.argmax(axis=2)
    flag = int(full[early != full][0])
    add_flag(own_bundle, flag, None)
    counts = [{"label": f"class {flag}", "flagged": 70, "lost": 0}]
    certify_by_hand(own_bundle, FIRST, min_recall=0.99, flags=counts)
    text = text_of(FIRST)
    assert "Recall: at least 99% of each flag's images keep it" in text
    assert (
        f"These images are past that bound: {np.mean(early != full):.2%} of answers change, and "
        f"the flag class {flag} is kept on {np.mean(early[full == flag] == flag):.1%} of its"
    ) in text


def test_a_saving_that_was_not_well_timed_says_so(text_of):
    assert text_of(FIRST, is_forecast=True).startswith("Forecast: It saves 75%")
    assert "not to be trusted: the machine is too busy" in text_of(FIRST, is_steady=False)
