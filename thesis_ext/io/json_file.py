"""The JSON records that commands write beside their results."""

import dataclasses
import json
import math
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any


def strict_json(value: Any) -> str:
    """Nested plain values, dataclasses, arrays and tensors as JSON: NaN is null, and infinities "inf" and "-inf"."""
    return json.dumps(_plain(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def has_keys(path: Path, keys: Set[str]) -> bool:
    """Whether there is a JSON object with these keys at `path`."""
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return False
    return isinstance(record, dict) and record.keys() >= keys


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.asdict(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value
