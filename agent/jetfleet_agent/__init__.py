"""The program on each device: it makes what the server desires true, and reports what it observes."""
