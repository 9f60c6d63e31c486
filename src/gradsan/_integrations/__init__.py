"""Ways to start a watch and show its findings: notebooks, pytest, callbacks and jobs of several processes."""
