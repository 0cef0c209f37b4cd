"""Score a version's predictions against labels, or against another version's. The server and the device both do."""
