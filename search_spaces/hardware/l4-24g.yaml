# NVIDIA L4 on PCIe 4, with 100 Gb/s for a node. Its 72 W limit keeps it far from its peak.
version: 1
device: L4
memory: 22500 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 121
matmul_tflops: 60
fp32_tflops: 13
memory_gb_s: 240
link_gb_s: 7
network_gb_s: 1.3
