"""One set of GPU schedules, printed as CUDA C or as OpenCL C."""
