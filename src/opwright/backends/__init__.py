"""Backends turn kernels into launches on one kind of device."""
