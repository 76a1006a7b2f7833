"""Parameters, update rules, and the kernels that apply them."""
