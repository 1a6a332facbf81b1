"""`dfbnet optimize` and `dfbnet attach`. torch is imported only once they run."""

import inspect
import re
import shlex
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from typer import BadParameter, Exit, Option, echo
from typer.core import TyperCommand

from dfbnet.engines.bundle.manifest import Precision
from dfbnet.engines.cli import options
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.terminal import printable
from dfbnet.export.optimizer.settings import DATA_HELP, OptimizerSettings
from dfbnet.models.loaders.questions import UnansweredError

Command: TypeAlias = Callable[..., None]

_TYPED = "dfbnet.arguments"
# From Python, these take more than a command line can give.
_AS_TYPED = {
    "model": str,
    "data": str | None,
    "labels": Path | None,
    "device": str | None,
    "tag_threshold": str | None,
    "prompts": Path | None,
}


class OptimizerCommand(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        """Ends a list of questions with the user's own command, and the likeliest answers."""
        try:
            return super().invoke(ctx)
        except UnansweredError as error:
            lines = [f"error: {error.lines[0]}", *error.lines[1:]]
            if error.likeliest:
                words = ["dfbnet", ctx.info_name, *ctx.meta[_TYPED], *_as_options(error.likeliest)]
                lines += ["Check the likeliest answers against your code, and run:"]
                lines += [f"    {shlex.join(words)}"]
            echo("\n".join(map(printable, lines)), err=True)
            raise Exit(1) from error

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Takes the numbers of --mean and --std with commas between them, as well as spaces."""
        ctx.meta[_TYPED] = list(args)
        words, wanted = [], 0
        for word in args:
            flag, _, value = word.partition("=")
            if flag in ("--mean", "--std"):
                words.append(flag)
                word, wanted = value, 3
            # They are often pasted from code, with its brackets.
            parts = re.findall(r"[^\s,()\[\]]+", word) if wanted > 0 else [word]
            if len(parts) > wanted > 0 or (wanted > 0 and word.startswith("--")):
                raise BadParameter("--mean and --std each take three numbers", ctx)
            words += parts
            wanted -= len(parts)
        return super().parse_args(ctx, words)


def _as_options(arguments: Mapping[str, object]) -> Iterator[str]:
    for name, value in arguments.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield str(value)


def with_settings(*left_out: str) -> Callable[[Command], Command]:
    """Gives a command a flag for each setting, beside or in place of its own."""

    def decorate(command: Command) -> Command:
        flags = dict(inspect.signature(OptimizerSettings).parameters)
        for name, kind in _AS_TYPED.items():
            typed = Annotated[kind, *flags[name].annotation.__metadata__]  # type: ignore[valid-type]
            flags[name] = flags[name].replace(annotation=typed)
        flags |= inspect.signature(command).parameters
        kept = [
            flag.replace(kind=flag.KEYWORD_ONLY)
            for name, flag in flags.items()
            if name not in (*left_out, "flags")
        ]
        command.__signature__ = inspect.Signature(kept)  # type: ignore[attr-defined]
        return command

    return decorate


@with_settings()
def optimize(
    data: Annotated[
        str | None, Option(help=f"{DATA_HELP} With none, the model is written as it is.")
    ] = None,
    as_json: options.JsonOption = False,
    **flags: Any,
) -> None:
    """Make your classifier cheaper to serve: add early exits, export them, and prove a bound."""
    from dfbnet.export.optimizer import pipeline
    from dfbnet.export.optimizer.summary import summarise_optimize

    result = pipeline.optimize(parse_settings(flags | {"data": data}))
    echo(result.model_dump_json(indent=2) if as_json else summarise_optimize(result))


@with_settings("max_disagreement", "confidence", "report", "exact_resize", "decode_on")
def attach(
    out: Annotated[Path, Option(help="The checkpoint to write.")],
    precision: Annotated[
        Precision | None,
        Option(help="What it will be exported in. By default fp16 with a GPU, fp32 without."),
    ] = None,
    **flags: Any,
) -> None:
    """The first step of `optimize` alone: add early exits, and write a checkpoint."""
    from dfbnet.export.optimizer import pipeline
    from dfbnet.export.optimizer.summary import summarise_attach
    from dfbnet.models.checkpoint import prepare_to_write

    prepare_to_write(out)
    for flag, given in {"--weights": flags["weights"], "MODEL": Path(flags["model"])}.items():
        if given and out.resolve() == given.resolve():
            raise DfbnetError(f"--out is the {flag} file, which would be lost; choose another")
    settings = parse_settings(flags | {"out": out, "precision": precision})
    echo(summarise_attach(pipeline.attach(settings), settings))


def parse_settings(flags: dict[str, Any]) -> OptimizerSettings:
    flags["device"] = options.parse_device(flags["device"])
    if (given := flags["tag_threshold"]) is not None:
        try:
            flags["tag_threshold"] = float(given)
        except ValueError:
            flags["tag_threshold"] = Path(given)
    return OptimizerSettings(**flags)
