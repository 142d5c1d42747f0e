"""The search: an Optuna study of short trials, and the verification of its best config."""
