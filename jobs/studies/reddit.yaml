# For study: every criterion adapts a stale recommender, as the paper does on Reddit; and the pilot study.
model: runs/reddit/base
data: data/reddit
out: runs/studies/reddit
phases: 1
recipe: published
methods: [full, random, maxloss, rho, greats, less, capt]
budgets: [0.1, 0.3, 0.5]
pilot: 300
# For two cores.
tuned_layers: 0.33
warm_up_settings: {epochs: 1}
concurrency: 2
