description: Private attention's error against N, epsilon and D, varied one at a time (arXiv 2407.14717)
notes: >-
  rmse is against exact attention. A method above mean, which answers every query with the mean of
  V, has learnt nothing from the keys. per_query's budget covers all M queries.
trials: 20
grid:
  method: [sketch, per_query, tree, published, mean]
  N: 16384
  D: 4
  epsilon: 1
  degree: 3
vary:
  N: [1024, 4096, 16384, 131072, 1048576]
  epsilon: [0.25, 0.5, 1, 2, 4]
  D: [2, 4, 6, 8]
quick:
  trials: 8
  method: [sketch, tree, mean]
  N: [1024, 16384]
  D: [2, 4]
baselines: [mean, exact]
plots:
  - {x: N, y: rmse, by: method, claimed: {sketch: -1}}
  - {x: epsilon, y: rmse, by: method, claimed: {sketch: -1}}
  - {x: D, y: rmse, by: method}
