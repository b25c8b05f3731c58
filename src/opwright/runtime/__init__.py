"""Plans, and the generated code that finds and runs them: entry point, executor, threads and buffer pool."""
