"""Plans, the generated executor, the kernel cache and the buffer pool."""
