"""One watch, and its output."""
