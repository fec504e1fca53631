import enum


class Turn(enum.IntEnum):
    """What has to wait until other parts of the target are matched."""

    TREE = enum.auto()
    ATTRIBUTES = enum.auto()  # a path that the caller gave to the same object comes first
    HELD_ARRAYS = enum.auto()  # they may be views of arrays that are filled
    KEYS = enum.auto()  # a dict's keys may be those arrays
    OPTIMIZERS = enum.auto()  # each parameter has to have its paths
    LAST = enum.auto()
    CHECKS = enum.auto()  # they look at the whole plan
