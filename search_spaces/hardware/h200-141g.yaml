# NVIDIA H200 SXM5 on NVSwitch, with a 400 Gb/s port for each GPU.
version: 1
device: H200
memory: 143150 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 989
matmul_tflops: 700
fp32_tflops: 51
memory_gb_s: 4200
link_gb_s: 360
network_gb_s: 45
