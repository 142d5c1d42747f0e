"""How this config relates to verl's: its spellings, its other keys, and the export to it."""
