import enum


class Tolerance(enum.IntEnum):
    """What may leave a marker when it cannot be stored."""

    NOTHING = enum.auto()
    FUNCTIONS = enum.auto()  # in a state dict; `restore` keeps the target's own
    ANYTHING = enum.auto()
