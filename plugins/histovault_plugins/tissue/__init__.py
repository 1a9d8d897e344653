"""Built-in tissue finders."""
