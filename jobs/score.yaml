# A job runs in a temporary copy of the code, so use absolute paths or URIs that every node can access.
target: /mnt/shared/runs/base
proxy: /mnt/shared/runs/proxy
data: /mnt/shared/data/phase-1/train.parquet
out: /mnt/shared/runs/scores
