"""The built-in ops, by family."""
