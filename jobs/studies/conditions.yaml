# For study: the default recipe's selection against random rows, whose larger budget compensates for planning and
# scoring. run.sh overrides the paths, and sets the condition.
model: runs/conditions-recommend/base
data: data/conditions-recommend
out: runs/studies/conditions-recommend-none
seeds: [0, 1, 2]
phases: 1
methods:
  auto:
  random: {budget: 0.5}
# Unselected rows have no effect, so the arms differ only by their selection.
recount: false
concurrency: 2
