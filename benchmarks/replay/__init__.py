"""The search beside plain samplers, replayed against a table that a GPU recorded."""
