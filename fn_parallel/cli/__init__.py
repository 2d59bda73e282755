"""Run files, the launcher, the training loop and the commands."""
