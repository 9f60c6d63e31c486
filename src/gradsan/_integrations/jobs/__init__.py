"""Training that spans several processes: each keeps its own report in a folder, and the reports are merged."""
