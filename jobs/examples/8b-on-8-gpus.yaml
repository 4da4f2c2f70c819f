# For adapt: an 8B model with LoRA and ZeRO-3 on eight pre-emptible GPUs of 40 GB or more.
model: s3://BUCKET/runs/base-8b
data: s3://BUCKET/data/phase-1
out: s3://BUCKET/runs/phase-1
budget: 0.3
device: cuda
actors: 8
workers: 8
wait: 900  # for the autoscaler, at the start and after a pre-emption
lora_rank: 16
zero_stage: 3
gradient_checkpointing: true
batch_size: 256
max_length: 512
