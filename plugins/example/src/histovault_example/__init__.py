"""One histovault plugin of each kind."""
