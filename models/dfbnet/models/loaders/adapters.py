"""A PEFT adapter, such as LoRA, merged into the transformers model that it was trained on."""

from dataclasses import replace

import torch

from dfbnet.engines.errors import DfbnetError, first_line
from dfbnet.models.loaders.places import find_file
from dfbnet.models.loaders.pretrained import ModelRequest, Pretrained
from dfbnet.models.loaders.processors import import_transformers
from dfbnet.models.loaders.transformers_models import with_processor

ADAPTER_CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."
_MERGE = (
    "merge it with peft's `merge_and_unload()`, save that with its processor, and name the folder"
)


def load_adapter(request: ModelRequest) -> Pretrained:
    transformers, name = import_transformers(request.name), request.name
    try:
        import peft
    except ModuleNotFoundError:
        raise DfbnetError(f"{name} is a PEFT adapter; `pip install peft`, or {_MERGE}") from None
    adapter = peft.PeftConfig.from_pretrained(name)
    base = _base_of(name, adapter.base_model_name_or_path)
    saved = {k.removeprefix(_PREFIX): v for k, v in peft.load_peft_weights(name, "cpu").items()}

    # A head that was trained with the adapter has classes of its own, which the base cannot name.
    own_config = find_file(name, "config.json")
    config = transformers.AutoConfig.from_pretrained(own_config or base, trust_remote_code=False)
    heads = [v for k, v in saved.items() if _is_head(k) and "lora_" not in k]
    if is_unlabelled := bool(heads) and not own_config:
        config.num_labels = len(heads[-1])
    network, loading = transformers.AutoModelForImageClassification.from_pretrained(
        base,
        config=config,
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        trust_remote_code=False,
    )
    unfilled = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    if missing := unfilled - {key.replace(".base_layer", "") for key in saved}:
        raise DfbnetError(
            f"neither {name} nor its base {base} has {min(missing)}, which would be random; "
            "train the adapter with the classifier among its modules_to_save"
        )
    model = peft.PeftModel(network, adapter)
    if unexpected := model.load_adapter(name, "default", torch_device="cpu").unexpected_keys:
        raise DfbnetError(f"{name} has {unexpected[0]}, for which its base {base} has no place")
    try:
        network = model.merge_and_unload()
    except Exception as error:  # Each kind of adapter has its own.
        raise DfbnetError(f"{name} cannot be merged into {base}: {first_line(error)}") from error
    merged = with_processor(
        request, network, name if find_file(name, "preprocessor_config.json") else base
    )
    return replace(merged, labels=()) if is_unlabelled else merged


def _base_of(name: str, base: str | None) -> str:
    try:
        if base and find_file(base, "config.json"):
            return base
        problem = f"{base!r} has no config.json"
    except DfbnetError as error:
        problem = str(error)
    raise DfbnetError(
        f"{name} is an adapter whose base cannot be loaded: {problem}. Correct "
        f"base_model_name_or_path in its {ADAPTER_CONFIG}, or {_MERGE}"
    )


def _is_head(key: str) -> bool:
    return key.endswith(".weight") and "classifier" in key.partition(".")[0]
