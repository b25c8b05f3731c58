"""From a call to its plan: the entry of each op, and the cache of plans."""
