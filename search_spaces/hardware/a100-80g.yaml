# NVIDIA A100 SXM4 on NVSwitch, with a 200 Gb/s port for each GPU.
version: 1
device: A100
memory: 81050 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 312
matmul_tflops: 260
fp32_tflops: 18.5
memory_gb_s: 1750
link_gb_s: 230
network_gb_s: 22
fp8_gain: 1
