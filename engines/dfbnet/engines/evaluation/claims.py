"""A certificate in words, and whether other images agree with it."""

from dfbnet.engines.bundle.certificate import Certificate, Risk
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
    if certificate.min_recall:
        facts["Recall"] = (
            f"at least {certificate.min_recall * 100:g}% of each flag's images keep it, in the "
            f"same proof ({', '.join(map(str, certificate.flags))} did)"
        )
    if certificate.decoder:
        facts["Decoders"] = (
            f"the CPU's and {certificate.decoder}; a change under either was counted"
        )
    return facts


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
        f"the flag {label} is kept on {recall:.1%} of its images"
        for label, recall in row.recalls.items()
        if recall is not None and recall < (certificate.min_recall or 0)
    ]
