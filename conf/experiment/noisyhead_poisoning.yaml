description: How far one poisoned prompt moves the predictions (arXiv 2504.16000)
notes: >-
  change compares two fits with independent noise, as the paper does, so for a private method it
  is mostly the gap between two draws. change_shared_noise is the poisoned prompt's own effect.
  Ridge is solved without cancellation here, and is then flat in c and p. Solving its normal
  equations in float64 gives a rise like the paper's, which is rounding.
trials: 500
grid:
  method: [published, noisyhead, ridge]
  c: [2, 4]
  p: [2, 2.02, 2.04, 2.06, 2.08, 2.1]
  epsilon: 0.5
  delta: 1.0e-2
quick:
  trials: 40
  p: [2, 2.05, 2.1]
baselines: [ridge, zero]
plots:
  - {x: p, y: change, by: method, scale: semilogy}
  - {x: p, y: change_shared_noise, by: method, scale: semilogy}
reference:
  - {method: ridge, c: 2, p: 2, change: 0.032}
  - {method: ridge, c: 2, p: 2.1, change: 0.065}
  - {method: ridge, c: 4, p: 2, change: 0.060}
  - {method: ridge, c: 4, p: 2.1, change: 0.087}
  - {method: published, c: 2, p: 2, change: 0.0048}
  - {method: published, c: 2, p: 2.1, change: 0.0048}
  - {method: published, c: 4, p: 2, change: 0.0048}
  - {method: published, c: 4, p: 2.1, change: 0.0048}
