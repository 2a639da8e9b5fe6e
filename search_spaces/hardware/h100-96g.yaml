# NVIDIA H100 with 96 GB of HBM2e at 500 W, on NVSwitch, with a 400 Gb/s port for each GPU.
version: 1
device: H100
memory: 97280 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 989
matmul_tflops: 590
fp32_tflops: 48
memory_gb_s: 2200
link_gb_s: 360
network_gb_s: 45
