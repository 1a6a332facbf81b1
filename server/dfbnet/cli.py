"""The two programs. This is the only module that knows every part.

Each part's commands import their heavy libraries when they run, so mounting them costs nothing.
"""

from typer import Typer

from dfbnet.engines.cli.calibrate import calibrate
from dfbnet.engines.cli.classify import classify
from dfbnet.engines.cli.evaluate import evaluate
from dfbnet.engines.cli.rollback import rollback
from dfbnet.engines.terminal import run_program
from dfbnet.export import default_bundle
from dfbnet.export.commands import export_engines
from dfbnet.export.doctor.commands import doctor
from dfbnet.export.learner.commands import learn
from dfbnet.export.optimizer.commands import OptimizerCommand, attach, optimize
from dfbnet.export.packaging.commands import package
from dfbnet.models.training.commands import train
from dfbnet.server.commands import serve

# In the order of use.
_COMMANDS = {
    "Make a model cheaper, and run it": (optimize, evaluate, serve, classify, package),
    "Keep it up to date": (learn, calibrate, rollback),
    "Other": (doctor, attach, train),
}


def program() -> Typer:
    """`dfbnet`"""
    app = Typer(
        help="Make an image classifier cheaper to serve. Easy images leave at an early exit, and "
        "the share of answers that change stays within a bound that you set.\n\n"
        "Start with: dfbnet optimize MODEL --data IMAGES --out BUNDLE",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for panel, commands in _COMMANDS.items():
        for command in commands:
            kind = OptimizerCommand if command in (optimize, attach) else None
            app.command(cls=kind, rich_help_panel=panel)(command)
    return app


def export_program() -> Typer:
    """`export-engines`"""
    app = Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(export_engines)
    return app


def main() -> None:
    run_program(lambda: program()(obj=default_bundle))


def export_main() -> None:
    run_program(export_program())


if __name__ == "__main__":
    main()
