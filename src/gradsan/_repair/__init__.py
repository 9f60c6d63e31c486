"""`gradsan fix`: candidate edits, trials of them on the real program, and the verdict."""
