"""What other libraries do, each run as a module in an environment that has that library."""
