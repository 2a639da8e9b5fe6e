# NVIDIA H800 SXM5: an H100 with 400 GB/s of NVLink, and a 400 Gb/s port for each GPU.
version: 1
device: H800
memory: 81000 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 989
matmul_tflops: 700
fp32_tflops: 51
memory_gb_s: 3000
link_gb_s: 160
network_gb_s: 45
