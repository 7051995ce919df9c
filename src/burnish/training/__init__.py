"""The state, the one step, the one loop, and the run folder they write."""
