"""Benchmarks of slideaug and the PyTorch baselines that it is compared with."""

import os

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # Otherwise its import sends a request to PyPI.
