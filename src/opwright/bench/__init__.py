"""`opwright bench`: our ops beside the same work in other libraries."""
