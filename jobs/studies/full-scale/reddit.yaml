# For study: the paper's Figures 3 to 6 and Table 2. First prepare reddit --phases 3, and train the model on phase 0 with
# --recommender rta and a 7B backbone (or pecrs with GPT-2, or reficr). Not run yet.
model: /mnt/shared/runs/reddit/base
data: /mnt/shared/data/reddit
out: /mnt/shared/runs/studies/reddit
recipe: published
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
methods: [full, random, maxloss, rho, greats, less, capt]
budgets: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
pilot: 300
