"""What each phase, algorithm, engine and model family is and needs. Imports no torch."""
