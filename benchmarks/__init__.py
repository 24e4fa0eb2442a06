"""Times Burnish beside its peers, each in a process of its own. Linux only."""
