# NVIDIA V100 SXM2 on NVLink, with one 100 Gb/s port for two GPUs.
version: 1
device: V100
memory: 16160 MiB
precision: fp16
gpus_per_node: 8
peak_tflops: 125
matmul_tflops: 95
fp32_tflops: 14
memory_gb_s: 780
link_gb_s: 120
network_gb_s: 5.5
fp8_gain: 1
