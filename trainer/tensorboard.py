"""TensorBoard, for runs in s3:// too: python -m trainer.tensorboard --logdir=s3://bucket/runs

TensorBoard reads through TensorFlow if that is installed, and TensorFlow knows only gs://.
"""

import runpy
import sys
import types

if __name__ == "__main__":
    if any("s3://" in argument for argument in sys.argv):
        # The presence of this module makes TensorBoard use its own readers.
        sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")
        sys.argv.append("--load_fast=false")
    runpy.run_module("tensorboard.main", run_name="__main__")
