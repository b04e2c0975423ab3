"""From indices, masks and offsets to sorted keys."""
