# GeForce RTX 3080 Ti on PCIe, with no peer-to-peer transfers and 10 Gb/s for a node.
version: 1
device: 3080 Ti
memory: 12040 MiB
precision: bf16
gpus_per_node: 4
peak_tflops: 68
matmul_tflops: 62
fp32_tflops: 23
memory_gb_s: 800
link_gb_s: 7
network_gb_s: 0.3
fp8_gain: 1
