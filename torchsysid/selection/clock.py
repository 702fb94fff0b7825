"""The time limit and Ctrl-C, which are all that can make two runs differ."""

import math
import time

from torchsysid.selection import tuning


class Clock:
    """Counts from its creation.

    Attributes:
        cut_in: Whether the limit has made some work stop early.
    """

    def __init__(self, limit: float | None) -> None:
        self.began, self.limit = time.monotonic(), limit or math.inf
        self.interrupted = self.cut_in = False

    def expired(self, share: float = tuning.FINAL_DEADLINE) -> bool:
        """Whether `share` of the time is gone."""
        late = time.monotonic() - self.began > share * self.limit
        self.cut_in |= late
        return late or self.interrupted

    @property
    def reason(self) -> str | None:
        """Why work was cut short, if it was."""
        if self.interrupted:
            return "interrupted"
        return "time limit" if self.cut_in else None

    def search_over(self) -> bool:
        """Whether the time that is left belongs to the final fit."""
        return self.expired(tuning.SEARCH_SHARE)
