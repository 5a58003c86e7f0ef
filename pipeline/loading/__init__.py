"""From an index to batches: the order, the loader's threads and tf.data."""
