description: Test risk against N and epsilon with each method at its own defaults
notes: >-
  Unless L is set it is √N, so a larger N also means longer prompts.
  Least squares within the prompt is exact on linear tasks without noise, and is then not drawn.
trials: 50
grid:
  method: [shrunk, scalar, pooled, noisyhead, dpsgd, published, ridge, least_squares, zero]
  N: [1000, 2000, 4000, 8000, 16000]
  epsilon: [0.25, 1, 4]
quick:
  trials: 8
  method: [shrunk, scalar, noisyhead, ridge, least_squares, zero]
  N: 4000
baselines: [ridge, least_squares, zero]
plots:
  - {x: N, y: test_risk, by: method}
  - {x: epsilon, y: test_risk, by: method}
