"""Figures beside their targets."""

import statistics
import sys
from collections.abc import Iterable


def ms(seconds: float) -> str:
    return f"{seconds * 1000:.1f} ms"


def percentile(values: Iterable[float], percent: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]


class Targets:
    """Prints each figure beside its target, and ends the program with 1 if any was missed."""

    def __init__(self) -> None:
        self._all_met = True

    def at_least(self, name: str, value: float, target: float) -> None:
        self._report(f"{name}: {value:.4g}, target at least {target:.4g}", value >= target)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._report(f"{name}: {value:.4g}, target at most {target:.4g}", value <= target)

    def exit(self) -> None:
        sys.exit(0 if self._all_met else 1)

    def _report(self, line: str, met: bool) -> None:
        print("met   " if met else "MISSED", line, flush=True)
        self._all_met &= met
