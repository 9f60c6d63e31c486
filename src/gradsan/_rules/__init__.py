"""Evidence in, findings out: a module for each kind, with its `gradsan explain` page beside it."""
