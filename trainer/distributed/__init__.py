"""Devices and workers: finding them, keeping in touch, and summing across them."""
