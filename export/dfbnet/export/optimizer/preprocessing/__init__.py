"""Checks that dfbnet prepares images as the user's own code does.

`expect_check.py` compares with the answers of `--expect`, and `processor_check.py` with the
model's own image processor.
"""
