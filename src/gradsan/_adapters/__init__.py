"""What the watcher and the rules must know of DDP, FSDP2 and trainers. Every session has these."""
