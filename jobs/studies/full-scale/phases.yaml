# For study: the paper's Table 4. First prepare reddit --phases 25, and train the model on phase 0. Not run yet.
model: /mnt/shared/runs/reddit-25/base
data: /mnt/shared/data/reddit-25
out: /mnt/shared/runs/studies/phases
recipe: published
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
methods: [full, rho, greats, capt]
budgets: [0.1, 0.3, 0.5, 0.7]
