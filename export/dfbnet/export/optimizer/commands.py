"""`dfbnet optimize` and `dfbnet attach`. torch is imported only once they run."""

import re
import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import BadParameter, Exit, Option, echo
from typer.core import TyperCommand

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.cli import options
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.cli.settings import as_words, validated, with_options
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import printable
from dfbnet.export.optimizer.settings import DATA_HELP, PRECISIONS, OptimizerSettings
from dfbnet.models.loaders.questions import UnansweredError

_TYPED = "dfbnet.arguments"
_CERTIFICATION = ("max_disagreement", "confidence", "report", "exact_resize", "decode_on")


class OptimizerCommand(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        """Follows any questions about the model with the user's command, plus likely answers."""
        try:
            return super().invoke(ctx)
        except UnansweredError as error:
            lines = [f"error: {error.lines[0]}", *error.lines[1:]]
            if error.likeliest:
                words = ["dfbnet", ctx.info_name, *ctx.meta[_TYPED], *as_words(error.likeliest)]
                lines += ["Check the likeliest answers against your code, and run:"]
                lines += [f"    {shlex.join(words)}"]
            echo("\n".join(map(printable, lines)), err=True)
            raise Exit(1) from error

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Takes the numbers of --mean and --std with commas between them, as well as spaces."""
        ctx.meta[_TYPED] = list(args)
        words, wanted = [], 0
        for word in args:
            option, _, value = word.partition("=")
            if option in ("--mean", "--std"):
                words.append(option)
                word, wanted = value, 3
            # The numbers are often pasted from code, with its brackets.
            parts = re.findall(r"[^\s,()\[\]]+", word) if wanted > 0 else [word]
            if len(parts) > wanted > 0 or (wanted > 0 and word.startswith("--")):
                raise BadParameter("--mean and --std each take three numbers", ctx)
            words += parts
            wanted -= len(parts)
        return super().parse_args(ctx, words)


@with_options(OptimizerSettings)
def optimize(
    data: Annotated[
        str | None,
        Option(
            help=f"{DATA_HELP} Without it, the bundle has no early exits, ready for serve --learn.",
            metavar="SOURCE",
        ),
    ] = None,
    as_json: options.JsonOption = False,
    **values: Any,
) -> None:
    """Add early exits to your model, certify a bound on changed answers, and write a bundle.

    Run it on the kind of machine that will serve, since it chooses the exits by timing them.
    """
    from dfbnet.export.optimizer import pipeline
    from dfbnet.export.optimizer.summary import summarise_optimize

    result = pipeline.optimize(validated(OptimizerSettings, values | {"data": data}))
    echo(result.model_dump_json(indent=2) if as_json else summarise_optimize(result))


@with_options(OptimizerSettings, without=_CERTIFICATION)
def attach(
    out: Annotated[Path, Option(help="The .safetensors checkpoint to write.", metavar="FILE")],
    precision: Annotated[
        Precision | None,
        Panel.HARDWARE.option(
            f"The precision that you will export in: {PRECISIONS}. By default fp16 on a GPU, and "
            "fp32 on a CPU.",
            metavar="NAME",
        ),
    ] = None,
    **values: Any,
) -> None:
    """Add early exits to your model and write a checkpoint: the first step of optimize.

    Follow it with export-engines and calibrate.
    """
    from dfbnet.export.optimizer import pipeline
    from dfbnet.export.optimizer.summary import summarise_attach
    from dfbnet.models.checkpoint import prepare_to_write

    prepare_to_write(out)
    for name, given in {"--weights": values["weights"], "MODEL": Path(values["model"])}.items():
        if given and out.resolve() == given.resolve():
            raise DfbnetError(f"--out is the {name} file, which would be lost; choose another")
    settings = validated(OptimizerSettings, values | {"out": out, "precision": precision})
    echo(summarise_attach(pipeline.attach(settings), settings))
