"""A container's first process: python -m trainer.supervise TRAINER_FLAGS...

It runs the trainer, and runs it again when it stopped because of another worker. So a preemption
replaces only the pod that it hit, and the other pods keep their caches.
"""

import sys

from pipeline.runtime import streams
from trainer.jobs.supervisor import supervise

if __name__ == "__main__":
    streams.survive_closed_stderr()
    sys.exit(supervise(sys.argv[1:]))
