description: "Private attention's error on your Q, K and V: data=FILE"
notes: rmse is against exact attention on the unclipped arrays. per_query's budget covers all M queries.
trials: 20
grid:
  method: [sketch, per_query, mean]
  epsilon: [0.5, 1, 2, 4, 8]
quick:
  trials: 4
  epsilon: [1, 4]
baselines: [mean, exact]
plots:
  - {x: epsilon, y: rmse, by: method}
