"""One file for each experiment; its grid and plots are in conf/experiment. Internal."""
