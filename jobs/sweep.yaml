# A job runs in a temporary copy of the code, so use absolute paths or URIs that every node can access.
model: /mnt/shared/runs/base
data: /mnt/shared/data/phase-1
out: /mnt/shared/runs/sweep
search:
  budget: [0.1, 0.2, 0.4]
  tau: [0, 0.2]
  delta: [0.01, 1]
