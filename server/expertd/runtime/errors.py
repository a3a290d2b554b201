"""Errors whose message is meant for the user."""


class ExpertdError(Exception):
    """Says what is wrong and what to do about it. The command line prints it without a traceback."""


class Unavailable(ExpertdError):
    """No request can be served now. The same request may succeed later."""


class WorkerLost(Unavailable):
    """The work can be done again without that worker."""


class Superseded(Unavailable):
    """Another router now places that worker's experts."""


class DeviceFailed(ExpertdError):
    """The process can compute nothing more. It must end, so that another takes its place."""


class NotNative(ExpertdError):
    """A variant of a native family that only the transformers backend can run."""
