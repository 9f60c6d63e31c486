"""The HTML report, and the drawings that notebooks share with it. Nothing here imports torch."""
