"""`opwright bench`: our ops beside the same work in other libraries."""

# Each is a module here with a function `cases`. It is imported only when it runs, since it may need other libraries.
SUITES = (
    "loops",
    "new-sizes",
    "per-sample",
    "closures",
    "inside-jax",
    "scaling",
    "start-up",
    "first-calls",
    "beside-pytorch",
    "beyond-memory",
    "optimisers",
    "products",
    "attention",
    "layers",
    "convolutions",
    "cliffs",
    "ordering",
    "special",
    "random-numbers",
    "everyday",
    "models",
)
