"""The sample time that an instrument states above its table."""

import re
from collections.abc import Sequence

from torchsysid.data.reading import cells

# A label without a unit, or in seconds: LabVIEW's `Delta_X`, an oscilloscope's `Increment`.
_STEP = re.compile(
    r"\W*(?:delta_?[xt]|dt|(?:x|time)?_?increment|timestep|sampl(?:e|ing)_?(?:interval|period))"
    r"(?:[(\[]s[)\]])?"
)
_RATE = re.compile(r"\W*sampl(?:e|ing)_?(?:rate|frequency)(?:[(\[]hz[)\]])?")


def stated_sample_time(rows: Sequence[Sequence[str]]) -> float | None:
    """The number beside or below a label for the sample time, in the rows above the samples."""
    for row, below in zip(rows, [*rows[1:], []], strict=False):
        for position, cell in enumerate(row):
            label, *same_cell = re.split("[:=]", cell, maxsplit=1)
            key = cells.name_key(label)
            if not (_STEP.fullmatch(key) or _RATE.fullmatch(key)):
                continue
            beside = [text for text in (*same_cell, *row[position + 1 :]) if text.strip()]
            for texts in (beside, below[position : position + 1]):
                if step := _sample_time(key, " ".join(texts).lower().split()):
                    return step
    return None


def _sample_time(label: str, words: list[str]) -> float | None:
    """From the number that starts the words, unless another unit than s or Hz follows it."""
    if not words or not (marks := cells.marks(words[0])):
        return None
    value = cells.number(words[0], "," if "," in words[0] and "," in marks else marks[0])
    if value is None or not 0 < value < float("inf"):
        return None
    units = [word for word in words[1:2] if not cells.marks(word)]
    if _RATE.fullmatch(label):
        return 1 / value if units == ["hz"] or "hz" in label else None
    return value if units in ([], ["s"], ["sec"], ["seconds"]) else None
