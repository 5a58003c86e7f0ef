"""What a run stores: its folder, its checkpoints and the division of its data."""
