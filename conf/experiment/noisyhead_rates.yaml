description: The exponent of excess risk in N, L, D, T and epsilon, varied one at a time
notes: >-
  The claimed slopes are those of the bound 1/(N L^3 epsilon^2), which holds up to logarithms and
  at the paper's own T.
module: noisyhead_low_dim
trials: 200
grid:
  method: [published, noisyhead, zero]
  N: 4000
  L: 64
  D: 5
  T: 40
  epsilon: 1
vary:
  N: [1000, 2000, 4000, 8000, 16000]
  L: [16, 32, 64, 128, 256]
  D: [3, 5, 8, 12]
  T: [10, 20, 40, 80, 160]
  epsilon: [0.25, 0.5, 1, 2, 4]
quick:
  trials: 32
  method: [published, noisyhead]
  N: [2000, 4000]
  L: [32, 64]
  D: [3, 5]
baselines: [ridge, zero]
plots:
  - {x: N, y: excess_risk, by: method, claimed: {published: -1}}
  - {x: L, y: excess_risk, by: method, claimed: {published: -3}}
  - {x: D, y: excess_risk, by: method}
  - {x: T, y: excess_risk, by: method}
  - {x: epsilon, y: excess_risk, by: method, claimed: {published: -2}}
