# How figures and tables show our methods and keys.

# A method has one colour and marker in every figure. Those that share them never meet.
methods:
  - {colour: "#0072b2", marker: o, names: [noisyhead, sketch, ratio, exponential, memory, noisy]}
  - {colour: "#d55e00", marker: s, names: [published, laplace, whole, gaussian_tree]}
  - {colour: "#009e73", marker: ^, names: [shrunk, slots, brace, truncated, matrix]}
  - {colour: "#cc79a7", marker: D, names: [per_query, global, chunks, distance_p1]}
  - {colour: "#e69f00", marker: v, names: [scalar, centroids, endpoint, untrained, distance_p2]}
  - {colour: "#56b4e9", marker: P, names: [dpsgd, tree, shuffled]}
  - {colour: "#6a3d9a", marker: X, names: [transformer, store]}
  - {colour: "#8c564b", marker: <, names: [pooled, causal, naive]}
  - {colour: "#8f9a1a", marker: ">", names: [mixed]}
  - {colour: "#333333", marker: d, dash: [5, 2], names: [ridge, exact, clean]}
  - {colour: "#666666", marker: p, dash: [6, 2, 1, 2], names: [least_squares, public]}
  - {colour: "#808080", marker: h, dash: [2.5, 2], names: [mean]}
  - {colour: "#999999", marker: H, dash: [1, 1.6], names: [zero, query]}

# In the paper style. Any other name loses its underscores, and a word gains a capital.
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
