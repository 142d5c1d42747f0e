"""Running transformers' own model of a family that the fast decoder lacks."""
