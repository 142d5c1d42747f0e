"""Reading data files, and turning their rows into tokenized prompts."""
