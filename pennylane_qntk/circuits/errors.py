"""Why reading a circuit stops."""


class Untraceable(Exception):
    """The circuit did something with a traced value that a graph cannot record. A slower method may.

    `place` is the file and line of the user's code, where the traceback does not show them.
    """

    place: tuple[str, int] | None = None


class SampleDependent(Untraceable):
    """This sample cannot be traced, as when rounding decides a comparison. Other samples still can."""


class StoppedGradient(Untraceable):
    """The circuit's own autodiff gives other slopes than the trace, as with a custom derivative."""


class Unsupported(ValueError):
    """An engine cannot run this circuit exactly. Another may."""


class Refused(ValueError):
    """No engine can differentiate this circuit. The message tells the user what to change."""
