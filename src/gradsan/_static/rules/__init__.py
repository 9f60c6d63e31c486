"""The record of one interpreted program in, findings out. `selection.findings` runs all the rules."""
