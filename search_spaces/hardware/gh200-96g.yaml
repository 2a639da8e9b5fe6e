# NVIDIA GH200, four to a node on NVLink, with a 200 Gb/s port for each GPU.
version: 1
device: GH200
memory: 97280 MiB
precision: bf16
gpus_per_node: 4
peak_tflops: 989
matmul_tflops: 640
fp32_tflops: 50
memory_gb_s: 3500
link_gb_s: 320
network_gb_s: 22
