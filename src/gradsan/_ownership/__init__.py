"""Whose code, and whose exception: the program's, a library's or ours."""
