# For study: one default update of a recommender on ReDial, including repeated items, as published results do.
model: runs/rta/base
data: data/redial-repeats
out: runs/studies/rta
methods: [auto]
# For two cores.
seeds: 0
epochs: 1
val_epochs: 1
tuned_layers: 0.33
dtype: bfloat16
