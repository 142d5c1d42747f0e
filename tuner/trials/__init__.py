"""The warm worker processes that run a search's trials, and the work that they time."""
