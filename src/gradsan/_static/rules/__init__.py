"""The record of one interpreted program in, diagnoses out. `selection.diagnoses` runs all the rules."""
