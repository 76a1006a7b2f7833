"""Shows, with `torch.compile`'s guards, when replaying a pass equals running its Python."""
