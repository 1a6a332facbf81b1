"""Adding exits to a pretrained network, by distillation from it. Start at `pipeline.py`."""
