"""A rollout as a pure function: its state, what devices report and a clock in; its next state out."""
