# NVIDIA GB200 in a rack of 72 on NVLink, with a 400 Gb/s port for each GPU.
version: 1
device: GB200
memory: 188400 MiB
precision: bf16
gpus_per_node: 4
peak_tflops: 2500
matmul_tflops: 1600
fp32_tflops: 70
memory_gb_s: 6900
link_gb_s: 680
network_gb_s: 45
link_domain: 72
