"""Where tasks come from, and the environments that step them."""
