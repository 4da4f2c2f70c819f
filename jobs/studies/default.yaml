# For study: the default recipe without a memory, against full fine-tuning, and against a random subset,
# whose larger budget compensates for the time that the default recipe spends on planning.
model: runs/redial/base
data: data/redial
out: runs/studies/default-redial
phases: 1
seeds: [0, 1, 2, 3, 4]
methods:
  full:
  auto:
  random: {budget: 0.5}
memory_rows: 0
# For two cores.
tuned_layers: 0.33
epochs: 1
concurrency: 2
