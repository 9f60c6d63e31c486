"""An abstract interpreter for Python. Both arms of an unknown condition run, and a loop runs about twice."""
