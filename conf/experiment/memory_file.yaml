description: "Private retrieval's error on your bank and queries: data=FILE"
notes: >-
  epsilon is for each query; a release of M queries shares one epsilon among them. error is against
  the clean trajectory, for each coordinate. Where no queries were given, corrupted memories stand in,
  and mse is against those memories. query answers with the query, and mean with the bank's mean.
trials: 8
grid:
  method: [ratio, brace, mean, query]
  epsilon: [0.5, 1, 2, 4, 8, 16]
quick:
  trials: 4
  epsilon: [1, 8]
baselines: [clean, mean, query]
plots:
  - {x: epsilon, y: error, by: method}
  - {x: epsilon, y: mse, by: method}
