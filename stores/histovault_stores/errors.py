"""What can go wrong in a feature store. Every message names the cause and the remedy."""


class StoreError(ValueError):
    """The store cannot do what was asked."""


class DamagedError(StoreError):
    """Stored features are missing, cut short or changed."""


class MissingSlideError(StoreError, KeyError):
    """The feature set does not hold the slide."""

    __str__ = ValueError.__str__  # a KeyError would print its message in quotes
