description: Trials on the host
trials: 4
plots:
  - {x: N, y: total}
