"""Opening `--weights`, and putting them into a model."""
