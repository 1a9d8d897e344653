"""Using a registered version on slides."""
