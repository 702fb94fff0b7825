"""Results that show as a page in a notebook, and are saved as a page or as JSON."""

import json
import math
import os
from abc import ABC, abstractmethod
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

from torchsysid.support.checks import require_choice
from torchsysid.support.files import replacing

SUFFIXES = (".html", ".htm", ".json")
NOT_IN_JSON = {"json": False}  # the metadata of a dataclass field that `plain` leaves out


class Document(ABC):
    """What a report and a comparison share."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """JSON values, with `None` for any number that is not finite."""

    @abstractmethod
    def _page(self, standalone: bool) -> str:
        """The page or, unless `standalone`, a fragment for a notebook."""

    def _repr_html_(self) -> str:
        return self._page(standalone=False)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page or the JSON, as the suffix `.html` or `.json` says."""
        suffix = Path(path).suffix.lower()
        require_choice("A report's suffix", suffix, SUFFIXES)
        if suffix == ".json":
            text = json.dumps(self.to_dict(), allow_nan=False, ensure_ascii=False, indent=1)
        else:
            text = self._page(standalone=True)
        with replacing(path) as file:
            file.write(text.encode())


def plain(value: Any) -> Any:
    """Records and arrays as JSON values."""
    if is_dataclass(value):
        kept = [field.name for field in fields(value) if field.metadata != NOT_IN_JSON]
        value = {name: getattr(value, name) for name in kept}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
