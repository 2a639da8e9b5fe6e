# NVIDIA H20 on NVSwitch, with a 400 Gb/s port for two GPUs.
version: 1
device: H20
memory: 97280 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 148
matmul_tflops: 138
fp32_tflops: 32
memory_gb_s: 3500
link_gb_s: 360
network_gb_s: 22
