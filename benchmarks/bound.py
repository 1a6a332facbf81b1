"""Checks the certificate and the error budget, by replaying a bundle's scores on real images.

The images in `--data` stand for all traffic, so the true error of any thresholds is known.
"""

import typer

from bound_checks.bursts import bursts, grouping_cost
from bound_checks.calibration import calibration
from bound_checks.job_budget import job_budget
from bound_checks.probabilities import probabilities
from bound_checks.rare_classes import rare_classes
from bound_checks.search import search
from bound_checks.server_budget import server_budget
from dfbnet.engines.terminal import run_program

program = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)
certificate = program.command(rich_help_panel="The certificate")
for check in (calibration, search, bursts, grouping_cost, rare_classes, probabilities):
    certificate(check)
error_budget = program.command(rich_help_panel="The error budget")
error_budget(server_budget)
error_budget(job_budget)

if __name__ == "__main__":
    run_program(program)
