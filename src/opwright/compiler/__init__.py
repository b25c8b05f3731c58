"""Fusion, and the loop nests that every backend compiles."""
