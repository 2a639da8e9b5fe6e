"""One rank of `python -m trials` whose new tensors hold NaN, or the largest integer."""

import torch

from trials.__main__ import main
from trials.report import run_to_exit

if __name__ == "__main__":
    torch.use_deterministic_algorithms(True)
    run_to_exit(main)
