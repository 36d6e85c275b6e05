"""An order in which any leading share of some items is evenly spaced over all of them."""


def spread(count: int) -> list[int]:
    """The numbers below `count`, by their bits reversed."""
    return sorted(range(count), key=lambda index: f"{index:032b}"[::-1])
