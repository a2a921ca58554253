"""Cutting a range of rows into parts."""


def cuts(stop: int, size: int, start: int = 0) -> list[slice]:
    """Each has `size` rows, but the last may have fewer."""
    return [slice(low, min(low + size, stop)) for low in range(start, stop, size)]
