# NVIDIA L40S on PCIe 4, with 400 Gb/s for a node.
version: 1
device: L40S
memory: 45400 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 362
matmul_tflops: 220
fp32_tflops: 45
memory_gb_s: 680
link_gb_s: 14
network_gb_s: 5.5
