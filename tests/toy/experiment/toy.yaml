description: A private mean
trials: 8
quick: {trials: 3, N: 20}
baselines: [exact]
plots:
  - {x: N, y: error, by: epsilon, claimed: {gaussian: -2}}
reference:
  - {N: 100, epsilon: 1, error: 1.39e-3}
