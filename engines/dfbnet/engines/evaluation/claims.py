"""A certificate in words, and whether other images agree with it."""

from collections.abc import Mapping

from dfbnet.engines.bundle.certificate import Certificate, Risk
from dfbnet.engines.bundle.task_spec import TaskSpec
from dfbnet.engines.evaluation.table import Table

RISKS: dict[Risk, str] = {
    "disagreement": "answers change",
    "accuracy_loss": "accuracy is lost",
    "tag_mismatch": "an image's tags change on average",
}


def bound_claim(certificate: Certificate) -> str:
    risk = RISKS[certificate.risk]
    if certificate.task.is_multi_label:
        risk = risk.replace("answers", "sets of tags")
    if certificate.task.accept_above or certificate.task.is_raw:
        risk = risk.replace("answers", "decisions")
    return f"at most {certificate.bound * 100:g}% of {risk}"


def certificate_facts(certificate: Certificate, is_of_these_images: bool) -> dict[str, str]:
    """The lines of a summary, by heading."""
    images = "like these" if is_of_these_images else "like those it was proved on"
    facts = {
        "Certified": f"{bound_claim(certificate)}, at {certificate.confidence * 100:g}% confidence,"
        f" on images {images} ({certificate.observed:.1%} of {certificate.tested:,} did)"
    }
    if certificate.groups:
        facts["Groups"] = (
            f"{certificate.groups:,} among {certificate.sample_size:,} images, of which the proof "
            f"had {certificate.tested_groups:,}; near-duplicates count as one"
        )
    if certificate.provisional:
        facts["Provisional"] = (
            "it is one of the learner's repeated attempts, so it relies on the error budget. "
            "`dfbnet calibrate` on new images gives a certificate that stands alone"
        )
    if cuts := certificate.task.accept_above:
        facts["Decision"] = (
            f"which side of {' and '.join(f'{cut:g}' for cut in cuts)} the confidence is on and, "
            "for an accepted answer, its class"
        )
    if certificate.min_recall and certificate.task.is_raw:
        (count,) = certificate.flags
        facts["Recall"] = (
            f"at least {certificate.min_recall * 100:g}% of the images that your model keeps are "
            f"kept, in the same proof ({count.flagged - count.lost:,} of {count.flagged:,} were). "
            "No other image is kept"
        )
    elif certificate.min_recall:
        facts["Recall"] = (
            f"at least {certificate.min_recall * 100:g}% of each flag's images keep it, in the "
            f"same proof ({', '.join(map(str, certificate.flags))} did)"
        )
    if certificate.decoder:
        facts["Decoders"] = (
            f"the CPU's and {certificate.decoder}; a change under either was counted"
        )
    return facts


def crossing_facts(crossings: Mapping[float, float]) -> dict[str, str]:
    """A summary's line on what a confidence cut would see, for a model that states none."""
    if not crossings:
        return {}
    shares = ", ".join(f"{share:.1%} cross {cut:g}" for cut, share in crossings.items())
    return {
        "Confidence": f"is not bounded: of the answers, {shares}. If you act on such a cut, pass "
        "--accept-above P to `dfbnet optimize`"
    }


def describe_recall(task: TaskSpec, label: str, recall: float) -> str:
    if task.is_raw:
        return f"{recall:.1%} of the images that the full model keeps are kept"
    return f"the flag {label} is kept on {recall:.1%} of its images"


def breaches(certificate: Certificate, table: Table) -> list[str]:
    """Where the table's first row exceeds the certificate's bounds."""
    row = table.results[0]
    risks: dict[Risk, float] = {
        "disagreement": row.disagreement,
        "accuracy_loss": row.wrong - table.full_wrong if table.labelled else 0,
        "tag_mismatch": 0 if row.tag_overlap is None else 1 - row.tag_overlap,
    }
    seen = risks[certificate.risk]
    found = [f"{seen:.2%} of {RISKS[certificate.risk]}"] if seen > certificate.bound else []
    return found + [
        describe_recall(certificate.task, label, recall)
        for label, recall in row.recalls.items()
        if recall is not None and recall < (certificate.min_recall or 0)
    ]
