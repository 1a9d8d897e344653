"""What can go wrong in the registry. Every message names the cause and the remedy."""


class RegistryError(ValueError):
    """The registry cannot do what was asked."""


class PromotionRefused(RegistryError):
    """The audit gate keeps a version from an alias."""
