"""A data set as an index: its splits, its classes and its hold-out."""
