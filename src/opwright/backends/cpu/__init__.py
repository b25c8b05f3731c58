"""The CPU backend: schedules, LLVM emission and the JIT."""
