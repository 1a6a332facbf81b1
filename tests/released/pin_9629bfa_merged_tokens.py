"""Wrote the folder merged_tokens. Run it from a checkout of 9629bfa.

That release could make a branch of a transformer with fewer tokens, which later ones no longer try.
"""

import tempfile
from pathlib import Path

import torch
from timm.models import VisionTransformer

from dfbnet.engines.bundle.card import ModelCard, Preprocessing
from dfbnet.export.exporter import export_bundle
from dfbnet.models.attach.token_merging import with_merged_tokens
from dfbnet.models.checkpoint import Checkpoint
from dfbnet.models.tracing.capture import capture

OUT = Path(__file__).with_name("merged_tokens")

if __name__ == "__main__":
    torch.manual_seed(0)
    model = VisionTransformer(16, 4, num_classes=3, embed_dim=8, depth=3, num_heads=1, mlp_ratio=1)
    for weight in model.eval().parameters():
        torch.nn.init.normal_(weight, std=0.5)
    example = torch.randn(2, 3, 16, 16)
    main, branch = (capture(item, example, "vit") for item in (model, with_merged_tokens(model)))
    branch.share_weights_with(main)
    recipe = Preprocessing(size=16, mean=(0.5,) * 3, std=(0.25,) * 3)
    card = ModelCard(name="vit", labels=tuple("abc"), preprocessing=recipe, thresholds=(0.5, 0))
    stages, heads = [main.part(0, 0), main], [branch, main.part(len(main.program.steps))]
    with tempfile.TemporaryDirectory() as folder:
        Checkpoint.of_captured(card, stages, heads).save(path := Path(folder, "c.safetensors"))
        export_bundle(path, OUT, "fp32", max_batch=2, device="cpu")
    (OUT / ".lock").unlink()
