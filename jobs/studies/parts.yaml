# For study: the default recipe without a memory, with one component changed. All methods except the first select
# random rows, so they apply to data on which the default recipe's plan is criterion random.
model: runs/redial/base
data: data/redial
out: runs/studies/parts-redial
phases: 1
seeds: [0, 1, 2, 3, 4]
methods:
  drawn:
  no recount: {criterion: random, recount: false}
  no new rows: {criterion: random, epochs: 0}
memory_rows: 0
# For two cores.
tuned_layers: 0.33
epochs: 1
concurrency: 2
