"""The agent runs on each device. It brings the device to the server's desired state, and reports what it observes."""
