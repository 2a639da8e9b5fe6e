# GeForce RTX 4090 on PCIe 4, with no peer-to-peer transfers and 25 Gb/s for a node.
version: 1
device: 4090
memory: 24100 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 165
matmul_tflops: 158
fp32_tflops: 54
memory_gb_s: 900
link_gb_s: 9
network_gb_s: 0.35
