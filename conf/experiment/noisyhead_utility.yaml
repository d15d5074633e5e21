description: Test risk against N and epsilon at lam=0.002, where the head learns
trials: 50
grid:
  method: [noisyhead, moments, dpsgd, published, ridge, zero]
  N: [1000, 2000, 4000, 8000, 16000]
  epsilon: [0.25, 1, 4]
quick:
  trials: 8
  N: [2000, 16000]
  epsilon: 1
baselines: [ridge, zero]
plots:
  - {x: N, y: test_risk, by: epsilon}
  - {x: epsilon, y: test_risk, by: N}
