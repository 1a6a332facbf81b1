"""`dfbnet package`. ONNX is imported only once it runs, and torch only for `--like`."""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Context, Option, echo

from dfbnet.engines.backends.selection import DeviceChoice, check_backend_name, no_gpu_reason
from dfbnet.engines.budget.policy import default_goal
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.bundle.manifest import Manifest
from dfbnet.engines.bundle.onnx_signature import OnnxSignature
from dfbnet.engines.cli import options
from dfbnet.engines.cli.panels import Panel
from dfbnet.engines.errors import DfbnetError
from dfbnet.engines.runtime.thresholds import format_thresholds
from dfbnet.engines.terminal import printable

log = logging.getLogger(__name__)

_INT8_NEEDS_TENSORRT = (
    "on a GPU this bundle's int8 exits need TensorRT, and would be slow in one ONNX file. For a "
    "GPU, use --as triton, or make the bundle again with --precision fp16. For a CPU, give "
    "--device cpu to `dfbnet calibrate`, and then to this command"
)


def package(
    context: Context,
    form: Annotated[
        Literal["onnx", "triton"],
        Option(
            "--as",
            help="onnx writes one file for ONNX Runtime, and needs --fixed-thresholds for a bundle "
            "with an error budget. triton writes a model for Triton, which keeps the budget.",
        ),
    ],
    out: Annotated[Path, Option(help="The ONNX file to write, or Triton's model repository.")],
    bundle: Annotated[Path | None, Argument(help=options.BUNDLE_HELP)] = None,
    device: Annotated[
        str | None,
        Option(
            help="Where the package will run: a GPU's number, or cpu. By default, the kind of "
            "device that the bundle was certified on; Triton then uses every GPU.",
            metavar="N|cpu",
        ),
    ] = None,
    fixed_thresholds: options.FixedThresholdsOption = False,
    like: Annotated[
        Path | None,
        Panel.ONNX.option(
            "The ONNX file that you serve now, whose input and output the package copies. By "
            "default, the file that the bundle was made from.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    allow_different_tensors: Annotated[
        bool,
        Panel.ONNX.option(
            "Write the package even if it lacks an output of your ONNX file, or differs from it in "
            "a tensor's shape or type.",
            "--allow-different-tensors",
        ),
    ] = False,
    thresholds_input: Annotated[
        bool,
        Panel.ONNX.option(
            "Give the file a second input, `thresholds`, which every call must then feed. By "
            "default, the bundle's are built in.",
            "--thresholds-input",
        ),
    ] = False,
    triton_config: Annotated[
        Path | None,
        Panel.TRITON.option(
            "Your Triton model's config.pbtxt. The package takes its name and tensors, so your "
            "clients need no change. It needs the grpc extra.",
            metavar="FILE",
        ),
    ] = None,
    triton_output: Annotated[
        Literal["logits", "probabilities"] | None,
        Panel.TRITON.option(
            "What the output in --triton-config holds: logits or probabilities. By default, the "
            "same as in the ONNX file that the bundle was made from.",
            metavar="KIND",
        ),
    ] = None,
    backend: Annotated[
        str,
        Panel.TRITON.option(
            "What runs the model inside Triton: tensorrt, onnxruntime, or auto for the fastest "
            "that works.",
            metavar="NAME",
        ),
    ] = "auto",
) -> None:
    """Package a bundle for the ONNX Runtime or Triton server that you already run."""
    check_backend_name(backend)
    misplaced = {
        "--like is for --as onnx": like and form != "onnx",
        "--allow-different-tensors is for --as onnx": allow_different_tensors and form != "onnx",
        "--thresholds-input is for --as onnx": thresholds_input and form != "onnx",
        "--triton-config is for --as triton": triton_config and form != "triton",
        "--triton-output describes --triton-config": triton_output and not triton_config,
        "--as onnx is for onnxruntime": form == "onnx" and backend not in ("auto", "onnxruntime"),
    }
    if problems := [message for message, applies in misplaced.items() if applies]:
        raise DfbnetError(problems[0])
    choice = options.parse_device(device)
    opened = Bundle.open(bundle or options.bundled_model(context, choice))
    manifest, on_cpu = opened.manifest, _is_for_cpu(opened.manifest, choice, form)
    goal = default_goal(opened)
    if not (goal or fixed_thresholds):
        _require_covered(opened, on_cpu)
    if form == "onnx":
        lines = _as_onnx(
            opened,
            out,
            like,
            on_cpu,
            goal,
            fixed_thresholds,
            allow_different_tensors,
            thresholds_input,
        )
    else:
        lines = _as_triton(
            opened, out, triton_config, triton_output, backend, choice, fixed_thresholds
        )

    thresholds = format_thresholds(manifest.thresholds)
    if goal and not fixed_thresholds:
        lines.append(f"Each instance keeps an error budget, which holds {goal}.")
        if not manifest.certificate_for(on_cpu):
            lines.append("No certificate covers it on this device, so its exits start closed.")
    elif manifest.exits > 1:
        if not manifest.certificate_for(on_cpu):
            log.warning("No certificate covers it on this device; `dfbnet calibrate` makes one")
        held = "Feed it the thresholds" if thresholds_input else "Its thresholds are fixed at"
        lines += [
            f"{held} {thresholds}. No error budget holds a bound.",
            "Check them now and then, on recent images:",
            f"  dfbnet evaluate {shlex.quote(str(opened.folder))} --data IMAGES "
            f"--thresholds {thresholds}",
        ]
    else:
        log.warning("This bundle has no early exit, so it saves nothing; give `optimize` --data")
    echo("\n".join(map(printable, lines)))


def _is_for_cpu(manifest: Manifest, device: DeviceChoice, form: str) -> bool:
    """An int8 bundle has graphs for each kind of device. The default is the certified kind."""
    if device is not None:
        return device == "cpu"
    if manifest.certificate:
        return manifest.certificate_for(on_cpu=True) is not None
    return form == "onnx" or no_gpu_reason() is not None


def _require_covered(bundle: Bundle, on_cpu: bool) -> None:
    """A bound on accuracy has no error budget to take over where its certificate ends."""
    is_open = min(bundle.manifest.thresholds[:-1], default=1) < 1
    if is_open and bundle.last_certificate and not bundle.manifest.certificate_for(on_cpu):
        raise DfbnetError(
            f"the certificate of {bundle.folder} does not cover these thresholds on this device. "
            "Run `dfbnet calibrate` there, or pass --fixed-thresholds to use them with no bound"
        )


def _unbounded(bundle: Bundle, goal: Goal, fixed_thresholds: bool) -> str | None:
    """An ONNX file keeps no state, so only the certificate supports its bound."""
    certificate, missing = bundle.manifest.certificate_for(on_cpu=True), []
    if not certificate or certificate.provisional:
        reason = "the learner's certificate cannot stand alone" if certificate else "it has none"
        missing.append(
            f"get a certificate, since {reason}: `dfbnet calibrate "
            f"{shlex.quote(str(bundle.folder))} --data IMAGES` with a bound and new images"
        )
    if not fixed_thresholds:
        missing.append("pass --fixed-thresholds, to accept a bound only on images like the sample")
    if not missing:
        return None
    return (
        f"an ONNX file cannot keep the error budget that holds {goal} as traffic changes. "
        f"Use --as triton, which can, or {'; and '.join(missing)}"
    )


def _no_drop_in(signature: OnnxSignature) -> str | None:
    differences = []
    if others := ", ".join(signature.other_outputs):
        is_raw = signature.output_kind == "raw"
        lack = "the bundle was made without" if is_raw else "no exit can give"
        differences.append(f"{lack} its outputs {others}" + " (see --also-return)" * is_raw)
    if signature.has_other_form:
        differences.append("the package takes a batch, and gives its scores as floats")
    if not differences:
        return None
    return (
        f"the package is no drop-in for your file: {', and '.join(differences)}. "
        "If your code can work with that, pass --allow-different-tensors"
    )


def _as_onnx(
    bundle: Bundle,
    out: Path,
    like: Path | None,
    on_cpu: bool,
    goal: Goal | None,
    is_fixed: bool,
    may_differ: bool,
    takes_thresholds: bool,
) -> list[str]:
    from dfbnet.export.packaging.cascade_graph import default_signature, extra_tensors, input_shape
    from dfbnet.export.packaging.onnx_package import require_free, write_onnx

    require_free(out)
    manifest, signature = bundle.manifest, bundle.manifest.onnx_signature
    has_int8 = manifest.segment_hashes(on_cpu=True) != manifest.segment_hashes(on_cpu=False)
    if has_int8 and not on_cpu:
        raise DfbnetError(_INT8_NEEDS_TENSORRT)
    if like:
        from dfbnet.export.packaging.like_file import signature_of

        signature = signature_of(like, bundle)
    if signature is None:
        log.info("If you serve this model from an ONNX file, pass --like FILE to get its tensors")
        signature = default_signature(manifest)
    reasons = (
        _unbounded(bundle, goal, is_fixed) if goal else None,
        None if may_differ else _no_drop_in(signature),
    )
    if any(reasons):
        raise DfbnetError(". Also, ".join(filter(None, reasons)))
    files = write_onnx(bundle, out, signature, takes_thresholds)

    def tensor(name: str, dtype: str, row: tuple[int, ...]) -> str:
        return f"{name}: {dtype} [{', '.join(map(str, ('N', *row)))}]"

    extra = extra_tensors(signature)
    runtimes = "ONNX Runtime" + " or OpenVINO" * ("int8" not in manifest.precision)
    taken = tensor(signature.input_name, signature.input_dtype, input_shape(manifest, signature))
    given = ", ".join(tensor(i.name, signature.output_dtype, i.shape) for i in signature.outputs)
    lines = [
        f"Wrote {' and '.join(map(str, files))}, which gives the bundle's answers on its probes.",
        f"  in   {taken}"
        + f", and {extra.thresholds}: float32 [{manifest.exits}]" * takes_thresholds,
        f"  out  {given} ({signature.output_kind}), and {tensor(extra.exit, 'int32', ())}",
        f"It is for {runtimes}. As one TensorRT engine it would save nothing.",
    ]
    if verdict := extra.verdict(manifest.task):
        nans = ". An image that left early has NaN in every output" * manifest.task.is_raw
        lines.insert(3, f"       {tensor(verdict, 'bool', ())}{nans}")
    if has_int8:
        lines.append("Its int8 exits are for a CPU, and would be slow on a GPU.")
    return lines


def _as_triton(
    bundle: Bundle,
    out: Path,
    config: Path | None,
    output: str | None,
    backend: str,
    device: DeviceChoice,
    is_fixed: bool,
) -> list[str]:
    from dfbnet.engines.triton.config import read_triton_config
    from dfbnet.engines.triton.original_signature import recorded_output
    from dfbnet.export.packaging.triton_package import write_triton
    from dfbnet.export.packaging.triton_settings import TritonSettings

    manifest, tensors = bundle.manifest, "the tensors of dfbnet's own server"
    if config:
        output = output or recorded_output(manifest, read_triton_config(config))
        has_budget = not is_fixed and default_goal(bundle) is not None
        settings = TritonSettings.like(config, manifest, output, backend, device, has_budget)
        tensors = f"the tensors of {config}, and gives {output}"
    else:
        settings = TritonSettings.own(manifest, backend, device)
    settings = settings.with_fixed_thresholds() if is_fixed else settings
    folder = write_triton(bundle, out, settings, backend, device)
    return [
        f"Wrote {folder}, as version {settings.version}. It has {tensors}.",
        "Where Triton runs, with Python 3.11 or later:",
        f"  pip install -r {shlex.quote(str(folder / 'requirements.txt'))}",
        f"  tritonserver --model-repository {shlex.quote(str(out))}",
    ]
