"""Stores of format version 1 in mid-run, as the last release of that format wrote them."""
