"""What is wrong with a device, when that becomes an alert, and how people are told."""
