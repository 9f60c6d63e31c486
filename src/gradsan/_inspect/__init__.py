"""`describe` and `trace`: answers about a graph that need no watcher, and leave it as it was."""
