"""Brings a source's batches to a device, ahead of the stream that uses them."""
