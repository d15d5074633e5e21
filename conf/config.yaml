# What every run shares. An experiment's own keys are in experiment/NAME.yaml and its Python file.
defaults:
  - experiment: ???
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

wandb:  # WANDB_MODE and the like come before these; see docs/sweeps.md for online
  mode: offline  # or online, or disabled
  project: dpjax
  entity: null
  name: null  # by default the experiment's

launch:
  tasks: null  # how many tasks a launcher gets; by default one for each job, up to 64

hydra:
  output_subdir: null
  sweeper:
    params: {}  # Hydra cannot add to its own null
  job:
    chdir: false
