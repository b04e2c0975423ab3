"""Convert, gather and overwrite."""
