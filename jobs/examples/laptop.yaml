# For sweep, after the README's first steps: four trials, in minutes on a few CPU cores.
model: runs/base
data: data/redial/phase-1
out: runs/sweep
search:
  budget: [0.1, 0.3]
  tau: [0, 0.2]
