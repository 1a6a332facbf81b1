"""The two programs. This is the only module that knows every part.

Each part's commands import their heavy libraries when they run, so mounting them costs nothing.
"""

from typer import Typer

from dfbnet.engines.cli.calibrate import calibrate
from dfbnet.engines.cli.classify import classify
from dfbnet.engines.cli.evaluate import evaluate
from dfbnet.engines.cli.rollback import rollback
from dfbnet.engines.terminal import run_program
from dfbnet.export import commands as export_commands
from dfbnet.export import default_bundle
from dfbnet.export.doctor.commands import doctor
from dfbnet.export.learner.commands import learn
from dfbnet.export.optimizer.commands import OptimizerCommand, attach, optimize
from dfbnet.export.packaging.commands import package
from dfbnet.models.training.commands import train
from dfbnet.server.commands import serve


def main() -> None:
    """`dfbnet`"""
    program = Typer(
        help="Serve early-exit image classifiers: easy images leave at a cheap exit.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (
        optimize,
        serve,
        learn,
        classify,
        evaluate,
        calibrate,
        rollback,
        package,
        attach,
        train,
        doctor,
    ):
        program.command(cls=OptimizerCommand if command in (optimize, attach) else None)(command)
    run_program(lambda: program(obj=default_bundle))


def export_main() -> None:
    """`export-engines`"""
    export_commands.main()


if __name__ == "__main__":
    main()
