"""What other libraries do, each run as a module in an environment that has that library."""

import multiprocessing

# With Python's default, each of a loader's workers would import PyTorch again.
multiprocessing.set_start_method("fork", force=True)
