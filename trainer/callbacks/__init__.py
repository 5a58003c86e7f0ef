"""What happens between steps. `callback.py` has the protocol, and each other file one case."""
