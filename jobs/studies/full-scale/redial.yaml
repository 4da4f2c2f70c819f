# For study: the paper's Figure 5. First prepare redial (or inspired) --phases 1 --keep-repeats. Not run yet.
model: meta-llama/Llama-2-7b-chat-hf
recommender: rta
data: /mnt/shared/data/redial
items: /mnt/shared/data/redial/items.parquet
out: /mnt/shared/runs/studies/redial
recipe: published
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
methods: [full, random, maxloss, rho, greats, less, capt]
budgets: [0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9]
