"""`gradsan verify`: test hand-written derivatives, and what checkpoints recompute, in a running program."""
