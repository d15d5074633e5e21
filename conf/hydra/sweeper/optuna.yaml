# hydra/sweeper=optuna makes `dpjax run` act as `dpjax tune`, with the keys of Hydra's own plugin.
# That plugin needs an Optuna from before 3.0, and a job that returns one number.
defaults:
  - sampler: tpe

_target_: dpjax.sweep.tune
metric: null  # by default that of the experiment's first plot
direction: null  # minimize or maximize
n_trials: null  # candidates for each method; by default 20 for each range
params: {}
