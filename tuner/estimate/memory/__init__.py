"""The memory model: what each phase needs on the GPU and on the host."""
