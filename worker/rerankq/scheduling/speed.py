"""Predicts how long a batch will take from the batches before it."""

import time

# A batch's weight halves with each further half second of work.
HALF_LIFE_S = 0.5
# A stall, such as a paused process, counts as no more than this many times the prediction.
MAX_SURPRISE = 3
STALE_AFTER_S = 1


class Speed:
    """seconds = overhead + tokens * seconds_per_token"""

    def __init__(self, overhead_s: float = 0, seconds_per_token: float = 1e-9) -> None:
        self.overhead_s = overhead_s
        self.seconds_per_token = seconds_per_token
        self._observed_at = time.monotonic()

    @classmethod
    def from_two_batches(cls, small: tuple[int, float], large: tuple[int, float]) -> "Speed":
        """Fit the line through two (tokens, seconds) measurements."""
        average = large[1] / large[0]
        slope = (large[1] - small[1]) / max(large[0] - small[0], 1)
        # Noise must not make tokens look free.
        seconds_per_token = min(max(slope, average / 10), average)
        return cls(max(small[1] - small[0] * seconds_per_token, 0), seconds_per_token)

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._observed_at > STALE_AFTER_S

    def seconds(self, tokens: float) -> float:
        return self.overhead_s + tokens * self.seconds_per_token

    def tokens_within(self, seconds: float) -> float:
        return (seconds - self.overhead_s) / self.seconds_per_token

    def observe(self, tokens: int, seconds: float) -> None:
        predicted = self.seconds(tokens)
        seconds = min(seconds, MAX_SURPRISE * predicted)
        weight = min(1 - 0.5 ** (max(seconds, predicted) / HALF_LIFE_S), 0.5)
        # A busy machine slows the fixed and the per-token cost alike.
        change = 1 + weight * (seconds / predicted - 1)
        self.overhead_s *= change
        self.seconds_per_token *= change
        self._observed_at = time.monotonic()
