"""A file for each export format. Each has `write(trained, path, described)`.

`described` is what the JSON file holds.
"""
