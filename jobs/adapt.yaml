# A job runs in a temporary copy of the code, so use absolute paths or URIs that every node can access.
model: /mnt/shared/runs/base
data: /mnt/shared/data/phase-1
items: /mnt/shared/data/items.parquet
out: /mnt/shared/runs/phase-1
budget: 0.3
