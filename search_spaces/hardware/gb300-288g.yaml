# NVIDIA GB300 in a rack of 72 on NVLink, with an 800 Gb/s port for each GPU.
version: 1
device: GB300
memory: 283100 MiB
precision: bf16
gpus_per_node: 4
peak_tflops: 2500
matmul_tflops: 1800
fp32_tflops: 70
memory_gb_s: 7000
link_gb_s: 680
network_gb_s: 90
link_domain: 72
