"""The only code that touches a running program. It gathers evidence, and draws no conclusions."""
