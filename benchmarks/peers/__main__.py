"""Runs one peer, given as module.Class and JSON arguments. Each line on stdin gets a line on stdout."""

import json
import os
import sys
from importlib import import_module

from benchmarks.peers.tuning import best_setting, timed

# The libraries print, so the replies take stdout for themselves.
replies = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)

module, _, name = sys.argv[1].partition(".")
peer = getattr(import_module(f"benchmarks.peers.{module}"), name)(**json.loads(sys.argv[2]))
for line in sys.stdin:
    order = json.loads(line)
    if "tune" in order:
        setting = best_setting(peer, order["tune"])
        reply = setting, getattr(peer, "precision", None)
    else:
        reply = timed(peer, order["calls"], setting)
    print(json.dumps(reply), file=replies)
