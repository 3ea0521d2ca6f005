"""A worker that commits what it has fetched, as auto-commit does, to show that the audit can fail."""

import sys

from rerankq.cli.app import main
from rerankq.kafka.offsets import OffsetTracker

start = OffsetTracker.start


def start_and_finish(tracker: OffsetTracker, offset: int) -> bool:
    is_due = start(tracker, offset)
    tracker.finish(offset)
    return is_due


if __name__ == "__main__":
    OffsetTracker.start = start_and_finish
    sys.argv[1:] = ["serve"]
    main()
