"""Views of findings. Nothing here analyses a program or imports torch."""
