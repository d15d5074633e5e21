description: The sketch's error against the keys' clip range and the polynomial's degree
notes: Keys are standard normal and clipped to plus or minus clip. rmse is against exact attention on unclipped keys.
trials: 20
grid:
  method: [sketch, mean]
  clip: [0.5, 1, 2, 3, 4, 6]
  degree: [1, 2, 3, 4, 6]
quick:
  trials: 8
  clip: [1, 2, 4]
  degree: [1, 3]
baselines: [mean, exact]
plots:
  - {x: clip, y: rmse, by: degree}
  - {x: degree, y: rmse, by: clip, scale: semilogy}
