"""What every part that touches torch needs of its internals."""
