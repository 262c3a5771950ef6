"""Everything that roicomp raises for bad input. Each message names what it got and what would work."""


class Error(Exception):
    """Base of roicomp's errors."""


class ArgumentError(Error, ValueError):
    """An argument has the wrong shape or value."""


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or element type."""


class TraceError(Error, TypeError):
    """A traced function did something that a graph cannot express."""


class GradientError(Error, ValueError):
    """A gradient that does not exist was asked for."""


class ScheduleError(Error, ValueError):
    """A pass cannot be applied as asked."""


class IRError(Error, ValueError):
    """IR does not parse, does not verify or holds an op that cannot be compiled."""
