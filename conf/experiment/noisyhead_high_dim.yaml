description: Excess risk against N and epsilon at D=L=floor(sqrt(N)) (arXiv 2504.16000)
notes: >-
  At the paper's lam=N/D the reference is almost zero, so excess risk measures the noise and what
  is left of the random start. The claimed slopes are upper bounds that hold up to logarithms.
trials: 500
grid:
  method: [published, noisyhead, ridge, zero]
  N: [1000, 1200, 1500, 1800, 2100]
  epsilon: [0.01, 0.05, 0.1, 0.5, 1]
  delta: 1.0e-2
quick:
  trials: 100
  method: [published, noisyhead, zero]
  N: [1000, 2100]
  epsilon: [0.01, 0.1, 1]
baselines: [ridge, zero]
plots:
  - {x: N, y: excess_risk, by: epsilon, claimed: {published: -2}, up_to_logs: true}
  - {x: N, y: test_risk, by: epsilon, scale: semilogx}
  - {x: epsilon, y: excess_risk, by: N, claimed: {published: -2}}
reference:
  - {method: published, N: 1000, epsilon: 0.01, excess_risk: 8.72e-4}
  - {method: published, N: 1000, epsilon: 1, excess_risk: 1.68e-4}
