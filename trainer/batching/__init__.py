"""Placing sequences on ranks, cutting them into micro-batches, and packing those."""
