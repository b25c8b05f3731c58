"""Graphs on Dask arrays: fused work on each block, and trees of merges between blocks."""
