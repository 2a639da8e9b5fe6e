"""`python -m trials`, with DeepSpeed's refusal of fp16 on CPU lifted. The kernels do run."""

from deepspeed.accelerator import get_accelerator

from trials.__main__ import main

get_accelerator().is_fp16_supported = lambda: True
main()
