"""What ranks do together: agree on each step, exchange what they learn, and stay alike."""
