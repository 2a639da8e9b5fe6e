# NVIDIA A10G on PCIe 4, with no peer-to-peer transfers and 100 Gb/s for a node.
version: 1
device: A10G
memory: 22500 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 70
matmul_tflops: 62
fp32_tflops: 23
memory_gb_s: 490
link_gb_s: 5
network_gb_s: 1.3
fp8_gain: 1
