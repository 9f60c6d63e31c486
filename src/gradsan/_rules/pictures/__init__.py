"""The data from which a finding is drawn: plain, bounded, and made in time linear in the graph."""
