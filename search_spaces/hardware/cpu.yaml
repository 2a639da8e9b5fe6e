# One core for each rank, over gloo. `tune run` measures the real figures.
version: 1
device: cpu
kind: cpu
precision: fp32
gpus_per_node: 16
matmul_tflops: 0.06
fp32_tflops: 0.06
memory_gb_s: 20
link_gb_s: 1
link_latency_us: 100
network_gb_s: 0.5
network_latency_us: 150
fp8_gain: 1
