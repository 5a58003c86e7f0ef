"""A file for each export format. Each has `write(model, path)`, for a model of stock layers."""
