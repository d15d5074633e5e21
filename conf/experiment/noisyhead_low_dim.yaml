description: Excess risk against N and epsilon at D=5 (arXiv 2504.16000)
notes: >-
  At the paper's lam=5 even ridge learns almost nothing: compare each method with zero, and see
  test_risk. The claimed slopes are upper bounds that hold up to logarithms.
trials: 500
grid:
  method: [published, noisyhead, ridge, zero]
  N: [1000, 1500, 2000, 2500, 3000, 3500, 4000]
  epsilon: [0.2, 0.4, 0.6, 0.8, 1]
quick:
  trials: 100
  method: [published, noisyhead, zero]
  N: [1000, 4000]
  epsilon: [0.2, 0.6, 1]
baselines: [ridge, zero]
plots:
  - {x: N, y: excess_risk, by: epsilon, claimed: {published: -2.5}, up_to_logs: true}
  - {x: N, y: test_risk, by: epsilon, scale: semilogx}
  - {x: epsilon, y: excess_risk, by: N, claimed: {published: -2}}
reference:
  - {method: published, N: 1000, epsilon: 0.2, excess_risk: 4.987}
  - {method: published, N: 1000, epsilon: 0.4, excess_risk: 4.196}
  - {method: published, N: 1000, epsilon: 0.6, excess_risk: 2.035}
  - {method: published, N: 1000, epsilon: 0.8, excess_risk: 1.174}
  - {method: published, N: 1000, epsilon: 1, excess_risk: 0.7407}
  - {method: published, N: 4000, epsilon: 0.2, excess_risk: 1.246}
  - {method: published, N: 4000, epsilon: 0.4, excess_risk: 0.3102}
  - {method: published, N: 4000, epsilon: 0.6, excess_risk: 0.1367}
  - {method: published, N: 4000, epsilon: 0.8, excess_risk: 0.07806}
  - {method: published, N: 4000, epsilon: 1, excess_risk: 0.05048}
