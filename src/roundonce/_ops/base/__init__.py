"""What operators are written with."""
