# How figures and tables show our methods and keys.

# A method has one colour and marker in every figure. Those that share them never meet.
methods:
  - {colour: "#0072b2", marker: o, names: [noisyhead, sketch, ratio, exponential, memory, noisy, notes]}
  - {colour: "#d55e00", marker: s, names: [published, laplace, whole, gaussian_tree, dp_rag]}
  - {colour: "#009e73", marker: ^, names: [shrunk, slots, brace, truncated, matrix]}
  - {colour: "#cc79a7", marker: D, names: [per_query, global, chunks, distance_p1, invisible_ink]}
  - {colour: "#e69f00", marker: v, names: [scalar, centroids, endpoint, untrained, distance_p2, vote]}
  - {colour: "#56b4e9", marker: P, names: [dpsgd, tree, shuffled, wiener]}
  - {colour: "#6a3d9a", marker: X, names: [transformer, store]}
  - {colour: "#8c564b", marker: <, names: [pooled, causal, naive]}
  - {colour: "#8f9a1a", marker: ">", names: [mixed, probe]}
  - {colour: "#333333", marker: d, dash: [5, 2], names: [ridge, exact, clean, retrieval]}
  - {colour: "#666666", marker: p, dash: [6, 2, 1, 2], names: [least_squares, public]}
  - {colour: "#808080", marker: h, dash: [2.5, 2], names: [mean]}
  - {colour: "#999999", marker: H, dash: [1, 1.6], names: [zero, query, no_records]}

# For a user's methods. Each is far from all the others here, and from all of the above.
users_colours: ["#0000ff", "#ff00ee", "#ff0066", "#00bb00", "#114400", "#bb0088"]

# A metric with one of these names, or that ends in one after an underscore, lies from 0 to 1.
shares: [
  acc, accuracy, auc, coverage, em, f1, recall, share, kept, recovered, fired, switched, violated,
  survived, em_before, em_long, em_unrestored, recovered_spans, recovered_unseen, right, wrong,
  right_later,
]

# Any other name loses its underscores, and a word gains a capital.
method_labels:
  noisyhead: NoisyHead
  dpsgd: DP-SGD
  published: As published
  probe: Linear probe by DP-SGD
  wiener: Wiener filter
  per_query: Noise on each query
  gaussian_tree: Gaussian tree
  distance_p1: Distance, p = 1
  distance_p2: Distance, p = 2
  zero: Predicting zero
  mean: Predicting the mean
  query: Returning the query
  dp_rag: DP-RAG
  invisible_ink: InvisibleInk

labels:
  epsilon: ε
  epsilon_certified: Certified ε
  delta: δ
  lam: λ
  reference_lam: Reference λ
  beta: β
  gamma: γ
  kappa: κ
  tau: τ
  mse: MSE
  rmse: RMSE
  distance_rmse: Distance RMSE
  em: EM
  f1: F1
  sub_em: SubEM
  sub_em_unrestored: SubEM, unrestored
  sub_em_before: SubEM before training
  sub_em_long: SubEM on long documents
  em_before: EM before training
  em_long: EM on long documents
  auc: AUC
  lr: Learning rate
  mean_rmse: RMSE of the mean
  against_mean: Error over that of the mean
  over_own_mean: Risk over that of the task's mean
  over_mean: Error over that of the mean
  over_zero: Risk over that of zero
  over_ridge: Risk over that of ridge
  change: Change in the predictions
  change_shared_noise: Change, with shared noise
  chain_error: Error on the worst-case chain
  lower_bound: Audited lower bound on ε
  kept: Share kept
  recovered: Share recovered
  recovered_unseen: Share of unseen tokens recovered
  fired: Share fired
  switched: Share switched
  right: Share right
  wrong: Share wrong
  right_later: Share right in the later fields
