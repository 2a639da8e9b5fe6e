# NVIDIA B200 on NVSwitch, with a 400 Gb/s port for each GPU.
version: 1
device: B200
memory: 182630 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 2250
matmul_tflops: 1350
fp32_tflops: 65
memory_gb_s: 6500
link_gb_s: 680
network_gb_s: 45
