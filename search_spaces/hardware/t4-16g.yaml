# NVIDIA T4 on PCIe 3, with 50 Gb/s for a node. Its 70 W limit keeps it far from its peak.
version: 1
device: T4
memory: 14930 MiB
precision: fp16
gpus_per_node: 4
peak_tflops: 65
matmul_tflops: 28
fp32_tflops: 4.5
memory_gb_s: 240
link_gb_s: 6
network_gb_s: 1.5
fp8_gain: 1
