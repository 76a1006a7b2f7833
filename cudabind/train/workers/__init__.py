"""Worker threads, and the one call that trains on them."""
