"""The time limit and Ctrl-C, which are all that can make two runs differ."""

import math
import time

SEARCH_SHARE = 0.72  # of the work, and of a time limit


class Clock:
    """Counts from its creation.

    Attributes:
        cut_in: Whether the limit has made some work stop early.
    """

    def __init__(self, limit: float | None) -> None:
        self.began, self.limit = time.monotonic(), limit or math.inf
        self.interrupted = self.cut_in = False

    def expired(self, share: float = 0.9) -> bool:
        """Whether `share` of the time is gone."""
        late = time.monotonic() - self.began > share * self.limit
        self.cut_in |= late
        return late or self.interrupted

    def search_over(self) -> bool:
        """Whether the time that is left belongs to the final fit."""
        return self.expired(SEARCH_SHARE)
