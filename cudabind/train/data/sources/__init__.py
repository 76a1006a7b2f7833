"""Where batches come from. Nothing here knows a device."""
