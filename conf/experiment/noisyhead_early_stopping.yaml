description: Excess risk against the number of steps T (arXiv 2504.16000)
notes: >-
  The falling arm of published is its random start being forgotten. From a start at zero, as in
  noisyhead, more steps only add noise at this lam.
trials: 500
grid:
  method: [published, noisyhead, zero]
  T: [1, 21, 41, 61, 81, 101, 121, 141, 161, 181, 201, 221, 241, 261, 281, 301, 321, 341, 361, 381, 401, 421, 441, 461, 481]
  epsilon: 0.8
quick:
  trials: 40
  T: [1, 61, 141, 301, 481]
baselines: [ridge, zero]
plots:
  - {x: T, y: excess_risk, by: epsilon, scale: semilogy}
  - {x: T, y: test_risk, by: epsilon, scale: linear}
reference:
  - {method: published, T: 1, excess_risk: 6.19e-4}
  - {method: published, T: 141, excess_risk: 4.88e-5}
  - {method: published, T: 481, excess_risk: 3.89e-4}
