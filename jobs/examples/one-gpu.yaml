# For sweep: a 1B model on one GPU of 24 GB or more. Optuna proposes trials, and ASHA stops poor trials early.
model: /mnt/shared/runs/base-1b
data: /mnt/shared/data/phase-1
out: /mnt/shared/runs/sweep-1b
device: cuda
batch_size: 64
metric: ndcg@10
trials: 24
scheduler: asha
search:
  budget: {low: 0.05, high: 0.6, log: true}
  tau: {low: 0, high: 0.5}
  delta: {low: 0.01, high: 3, log: true}
  learning_rate: {low: 0.00005, high: 0.001, log: true}
