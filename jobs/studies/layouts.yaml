# For study: RecICL's layouts, which are slow on two cores, and the stream on the same samples of the rows.
model: EleutherAI/pythia-14m
data: data/likes-movietweetings
out: runs/studies/layouts-movietweetings
epochs: 1
phases: [5, 7, 9]
test_rows: 2000
retrain: false
models:
  stream: {train_rows: 4000, retrain: true}
  tallrec: {train_rows: 4000, retrain: true}
  recicl: {train_rows: 4000, retrain: true}
  recicl at random: {recommender: recicl, pick: random, train_rows: 4000}
  recicl with codes: {after: recicl, codes: binary, train_rows: 4000}
  untuned, prompted: {recommender: recicl, epochs: 0}
  tallrec, prompted: {after: tallrec, epochs: 0, demonstrations: 4}
  binllm: {after: tallrec, train_rows: 4000}
  binllm, prompted: {after: binllm, epochs: 0, demonstrations: 4}
  stream without counts: {recommender: stream, counts: false, train_rows: 4000}
  regression: {train_rows: 4000, retrain: true}
