# For study: eight updates in sequence.
model: runs/reddit-9/base
data: data/reddit-9
out: runs/studies/phases
recipe: published
methods: [full, random, capt]
# For two cores.
tuned_layers: 0.33
epochs: 1
concurrency: 2
