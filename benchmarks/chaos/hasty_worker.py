"""A worker that commits what it has fetched, as auto-commit does, to show that the audit can fail."""

import sys

from rerankq.cli.app import main
from rerankq.kafka.committing.ledger import Ledger

start = Ledger.start


def start_and_finish(ledger: Ledger, offset: int) -> bool:
    is_due = start(ledger, offset)
    ledger.finish(offset)
    return is_due


if __name__ == "__main__":
    Ledger.start = start_and_finish
    sys.argv[1:] = ["serve"]
    main()
