"""A finding, and the wording that findings share."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

GOOD, NOTE, CAUTION, BAD = "good", "note", "caution", "bad"


class Finding(NamedTuple):
    """A sentence, and whether it is `"good"`, a `"note"`, a `"caution"` or `"bad"`."""

    grade: str
    text: str


def grouped(for_each: Iterable[tuple[Finding, str]]) -> Iterator[Finding]:
    """One sentence for all the channels that share a finding; they take the place of its `{}`."""
    groups: dict[Finding, list[str]] = {}
    for finding, channel in for_each:
        groups.setdefault(finding, []).append(channel)
    return (Finding(grade, text.format(listed(names))) for (grade, text), names in groups.items())


def listed(items: Iterable[str], word: str = "and") -> str:
    """`a, b and c`."""
    names = list(items)
    return f"{', '.join(names[:-1])} {word} {names[-1]}" if len(names) > 1 else "".join(names)


def counted(count: int, one: str, several: str) -> str:
    """The count with its noun."""
    return f"{count:,} {one if count == 1 else several}"
