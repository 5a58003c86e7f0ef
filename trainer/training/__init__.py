"""Putting a run together, and its loop, step, optimizers and schedules."""
