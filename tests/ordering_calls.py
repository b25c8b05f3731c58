"""Samples for NumPy's cumulative functions, sorts, searches and quantiles, which `numpy_calls.py` takes in."""

from test_ordering import METHODS

TABLES = ["np.sort(y, None)", "np.sort(x, None)", "np.array([-1, 0, 0, 2.5])", "np.arange(-20, 20) / 8"]
SHARES = ["0.5", "0", "1", "0.3", "p", "[0.1, 0.5, 1]", "np.float32(0.75)", "np.array([[0.25], [0.6]])", "abs(y) / 9"]
# NumPy subtracts narrow integers in their own type when it interpolates, and so can wrap round.
SAMPLES = ["x + 0.0", "x + 0.0", "x % 5", "w"]
QUANTILES = ("quantile", "nanquantile", "percentile", "nanpercentile")
RUNNING = ("cumsum", "cumprod", "nancumsum", "nancumprod", "cumulative_sum", "cumulative_prod", "accumulate")
DISTINCT = "(np.arange(x.size).reshape(x.shape) * 7 % 101 + (x > 0) * 200)"

VALUES = {
    **dict.fromkeys(("include_initial", "right", "overwrite_input"), ("True", "False")),
    **{f"{name}.a": SAMPLES for name in QUANTILES},
    **{f"{name}.overwrite_input": ["False"] for name in (*QUANTILES, "median", "nanmedian")},
    **{f"{name}.order": ["None", "'a'"] for name in ("sort", "argsort")},
    **{f"{name}.q": [*SHARES, "50", "[5, 95]"] for name in QUANTILES[2:]},
    # NumPy 2.4 crashes if these are given an `out` that has no axes.
    **{f"{name}.out": ["np.zeros_like(RESULT)", "np.zeros_like(RESULT, float)", "None"] for name in RUNNING},
    "q": SHARES,
    "method": [*map(repr, METHODS), "'mean'"],
    "interpolation": ["None"],
    "kind": ["None", "'stable'", "'mergesort'", "'quicksort'", "'fastest'"],
    "stable": ["None", "True", "False"],
    # NumPy's default sort leaves the order of equal elements open.
    "argsort.a": [DISTINCT],
    "lexsort.keys": ["(x, y)", "[i, m, x]", "x", "(x,)", "(x, C)"],
    "searchsorted.a": TABLES,
    "searchsorted.v": ["x", "y", "p", "n", "w", "C"],
    "side": ["'left'", "'right'", "'middle'"],
    "sorter": ["None"],
    "digitize.bins": [*TABLES, "np.sort(y, None)[::-1]", "[3, 2, 2, 0]", "w", "[1]", "y.ravel()"],
}
# What a method is called on, where any array will not do
RECEIVERS = {"argsort": DISTINCT, "searchsorted": TABLES[1]}
