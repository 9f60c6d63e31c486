"""The rules: the timeline and the two accounts go in, and diagnoses come out. They use no torch, and word nothing."""
