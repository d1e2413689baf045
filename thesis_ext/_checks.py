"""Checks of arguments that several features share."""


def whole_number(name: str, value: int, least: int, most: int | None = None) -> int:
    """Return `value` as an int, or say that it is not a whole number in the range."""
    if not hasattr(value, "__index__") or value < least or (most is not None and value > most):
        limits = f", {least} or more" if most is None else f" from {least} to {most:,}"
        raise ValueError(f"{name} must be a whole number{limits}, got {value!r}")
    return int(value)
