"""Finding, downloading and reading a model's files. Imports neither torch nor transformers."""
