"""A study on disk: starting it, deciding whether it may resume, and writing its files safely."""
