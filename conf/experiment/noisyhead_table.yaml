description: "Test risk on held-out tasks of your table: data=FILE task=COLUMN target=COLUMN"
notes: >-
  test_risk is the squared error in the target's units, with every held-out task counting the
  same. Each task is centred on its own examples, so zero predicts the task's own mean.
trials: 50
grid:
  method: [mixed, pooled, scalar, noisyhead, dpsgd, ridge, least_squares, zero]
  epsilon: [0.5, 1, 2, 4, 8]
quick:
  trials: 10
  method: [mixed, pooled, noisyhead, ridge, zero]
  epsilon: [1, 4]
baselines: [ridge, least_squares, zero]
plots:
  - {x: epsilon, y: test_risk, by: method, scale: semilogx}
