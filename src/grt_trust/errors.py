"""The errors that grt_trust raises. Each message gives the cause and what to do about it, in one line."""


class Refused(Exception):
    """A trust check failed: something was altered, or comes from a signer or peer that is not trusted."""


class Malformed(Exception):
    """A file is of the wrong kind or from a later release, or an identity is unreadable or damaged."""


class ChannelBroken(Exception):
    """The secure channel failed for a reason other than a certificate, and cannot be used again."""


class Oversized(ChannelBroken):
    """The peer announced a message above this side's limit."""
