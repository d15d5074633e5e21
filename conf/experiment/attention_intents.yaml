description: "Classify your texts by private attention: data=FILE text=COLUMN label=COLUMN"
notes: >-
  The set of labels is treated as public. The store's budget covers all M queries, and slots, probe
  and centroids answer any number. probe is a linear classifier trained by DP-SGD.
  exact is attention without privacy, and mean gives the commonest label.
trials: 5
grid:
  method: [slots, probe, centroids, store, exact, mean]
  epsilon: 4
  N: null
  M: null
vary:
  epsilon: [0.5, 1, 2, 4, 8]
  N: [1000, 3000, null]
  M: [100, 1000, null]
quick:
  trials: 2
  epsilon: [1, 4]
  N: null
  M: null
baselines: [mean, exact]
plots:
  - {x: epsilon, y: accuracy, by: method, scale: semilogx}
  - {x: N, y: accuracy, by: method, scale: semilogx}
  - {x: M, y: accuracy, by: method, scale: semilogx}
