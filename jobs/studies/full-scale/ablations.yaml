# For study: the paper's Figures 6 and 7, Appendix D and Table 5, from the model and data of reddit.yaml. Not run yet.
model: /mnt/shared/runs/reddit/base
data: /mnt/shared/data/reddit
out: /mnt/shared/runs/studies/ablations
phases: 1
recipe: published
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
budgets: 0.4
methods:
  capt:
  unweighted: {weighting: false}
  tau 0: {tau: 0}
  tau 0.5: {tau: 0.5}
  tau 1: {tau: 1}
  kl: {kl: 0.1}
  replay by capt: {replay_budget: 0.1}
  replay by greats: {replay_budget: 0.1, replay_criterion: greats}
  replay at random: {replay_budget: 0.1, replay_criterion: random}
  all weights: {lora_rank: 0, zero_stage: 3, workers: 8}
