"""Sources of batches, and the prefetcher that brings them to a device."""
