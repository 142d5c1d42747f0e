"""A rank's state, its sharded models, the micro-batch loops, offload, and the process itself."""
