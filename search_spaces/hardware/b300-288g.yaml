# NVIDIA B300 on NVSwitch, with an 800 Gb/s port for each GPU.
version: 1
device: B300
memory: 274000 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 2250
matmul_tflops: 1450
fp32_tflops: 65
memory_gb_s: 6700
link_gb_s: 680
network_gb_s: 90
