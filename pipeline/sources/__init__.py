"""The layouts that data comes in. Each module turns one into a `Dataset`."""
