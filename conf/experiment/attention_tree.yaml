description: Range sums by the tree and by the matrix mechanism, and weighted distances
notes: >-
  variance_over_formula is a tree's squared error over its nodes' variance times the nodes that a
  query adds, and should be 1.
trials: 50
grid:
  method: [tree, gaussian_tree, matrix, distance_p1, distance_p2]
  N: 4096
  D: 1
  epsilon: 1
vary:
  N: [64, 512, 4096, 32768]
  epsilon: [0.25, 1, 4]
quick:
  trials: 16
  N: [256, 4096]
plots:
  - {x: N, y: rmse, by: method}
  - {x: N, y: distance_rmse, by: method}
  - {x: N, y: variance_over_formula, by: method, scale: semilogx}
  - {x: epsilon, y: rmse, by: method}
