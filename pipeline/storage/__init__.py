"""Local files, buckets and the cache."""
