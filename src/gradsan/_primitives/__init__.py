"""detach, keep, linearize and tbptt: plain PyTorch, independent of the watcher."""
