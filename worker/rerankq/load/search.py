"""Finds the highest rate that holds a deadline."""

import math
from collections.abc import Awaitable, Callable

from rerankq.load.trial import Trial

CLOSE_ENOUGH = 1.1


async def search(run: Callable[[float], Awaitable[Trial]], rate: float, max_trials: int) -> list[Trial]:
    """Double or halve the rate until one holds and one does not, then close in on the limit between them.

    With no deadline there is no limit to find, so there is one trial.
    """
    held, failed = 0.0, math.inf
    trials: list[Trial] = []
    while len(trials) < max_trials:
        trials.append(trial := await run(rate))
        held, failed = (rate, failed) if trial.holds else (held, rate)
        # One request alone cannot be made any lighter.
        is_hopeless = not trial.holds and trial.requests == 1
        if trial.holds is None or is_hopeless or failed <= CLOSE_ENOUGH * held:
            break
        rate = 2 * held if failed == math.inf else (held + failed) / 2
    return trials
