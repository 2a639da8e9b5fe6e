# AMD MI300X on Infinity Fabric, with a 400 Gb/s port for each GPU. For `plan` only.
version: 1
device: MI300X
memory: 196290 MiB
precision: bf16
gpus_per_node: 8
peak_tflops: 1307
matmul_tflops: 620
fp32_tflops: 95
memory_gb_s: 4300
link_gb_s: 310
network_gb_s: 45
