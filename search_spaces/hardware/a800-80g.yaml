# NVIDIA A800 SXM4: an A100 with two thirds of its NVLink, and a 200 Gb/s port for two GPUs.
version: 1
device: A800
memory: 81050 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 312
matmul_tflops: 260
fp32_tflops: 18.5
memory_gb_s: 1750
link_gb_s: 155
network_gb_s: 11
fp8_gain: 1
