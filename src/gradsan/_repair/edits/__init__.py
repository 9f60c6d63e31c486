"""Candidate edits for each kind of repair. They may be wrong: the trials decide."""
