"""Scoring responses with the user's function, a built-in scorer or a reward model."""
