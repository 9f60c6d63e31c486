"""What is known of a run, as plain data: its timeline, its two accounts, and the questions that may be asked."""
