"""The MQTT broker, and the server's link to it."""
