"""Traced values, which pass for each library's own arrays while a user's function runs."""
