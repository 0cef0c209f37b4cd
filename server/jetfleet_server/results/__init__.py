"""Jobs, and the results that devices send."""
