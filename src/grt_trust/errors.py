"""How a trust operation fails. Each message names the cause and the way out, in one line."""


class Refused(Exception):
    """A trust check failed."""


class Malformed(Exception):
    """Not such a file at all, an unreadable or damaged identity, or a version from a later release."""


class ChannelBroken(Exception):
    """The secure channel failed for a reason other than a certificate, and cannot be used again."""


class Oversized(ChannelBroken):
    """The peer announced a message above this side's limit."""
