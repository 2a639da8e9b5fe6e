model_name_or_path: model
dataset_name: data
use_peft: true
lora_target_modules: [q_proj, v_proj]
max_length: 64
bf16: false
num_processes: 2
per_device_train_batch_size: 1
gradient_accumulation_steps: 16
gradient_checkpointing: true
num_train_epochs: 3
output_dir: out
report_to: none
