"""The program's source: its files, loops, stores and names."""
