"""Conversions between the element types, which every other kernel reads and writes through."""
