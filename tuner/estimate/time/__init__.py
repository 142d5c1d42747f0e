"""How long each phase of a step takes: from counted work and published rates, or from short timings."""
