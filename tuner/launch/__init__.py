"""Starting, watching and reaping ranks, for trials and runs alike."""
