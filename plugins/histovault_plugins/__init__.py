"""The built-in plugins. They use the same entry points and public names as anyone else's."""
