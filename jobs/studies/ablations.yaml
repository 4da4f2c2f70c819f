# For study: CAPT with one component changed at a time.
model: runs/reddit/base
data: data/reddit
out: runs/studies/ablations
phases: 1
recipe: published
methods:
  capt:
  unweighted: {weighting: false}
  tau 0: {tau: 0}
  tau 0.5: {tau: 0.5}
  tau 1: {tau: 1}
  kl: {kl: 0.1}
  replay by capt: {replay_budget: 0.1}
  replay at random: {replay_budget: 0.1, replay_criterion: random}
  all weights: {lora_rank: 0}
# For two cores.
tuned_layers: 0.33
concurrency: 2
