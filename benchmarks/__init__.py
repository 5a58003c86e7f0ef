"""Side-by-side measurements. docs/results.md holds their figures."""
