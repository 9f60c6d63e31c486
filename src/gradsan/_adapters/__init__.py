"""Frameworks as sources of events: DDP, FSDP2 and trainers. Every session has these."""
