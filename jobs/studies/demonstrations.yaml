# For study: RecICL with other numbers of demonstrations, as in layouts.yaml, which has 0 and 4.
model: EleutherAI/pythia-14m
data: data/likes-movietweetings
out: runs/studies/demonstrations
epochs: 1
phases: [5, 7, 9]
test_rows: 2000
retrain: false
models:
  M = 1: {recommender: recicl, demonstrations: 1, train_rows: 4000}
  M = 2: {recommender: recicl, demonstrations: 2, train_rows: 4000}
  M = 8: {recommender: recicl, demonstrations: 8, train_rows: 4000}
