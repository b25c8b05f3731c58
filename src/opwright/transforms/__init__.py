"""Users' ops, and the functions that differentiate and explain them."""
