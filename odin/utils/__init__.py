"""Memoising, function pickling, nested structures and files."""
