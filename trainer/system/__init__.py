"""Files, signals and container limits: what the trainer needs from the operating system."""
