# For study: the stream layout and the baselines, on every row of every later phase.
model: EleutherAI/pythia-14m
data: data/likes-movietweetings
out: runs/studies/likes-movietweetings
epochs: 1
models:
  last four:
  item rate:
  regression:
  mf:
  sasrec:
  hashgnn:
  stream:
  stream without counts: {recommender: stream, counts: false, retrain: false}
