# For study: every criterion adapts an untuned language model to the task, as the paper does on ReDial and INSPIRED.
model: sentence-transformers/all-MiniLM-L6-v2
data: data/redial
items: data/redial/items.parquet
out: runs/studies/redial
phases: 0
recipe: published
methods: [full, random, maxloss, rho, greats, less, capt]
budgets: [0.1, 0.3, 0.5]
# For two cores.
max_length: 64
tuned_layers: 0.33
epochs: 1
warm_up_settings: {epochs: 1}
concurrency: 2
