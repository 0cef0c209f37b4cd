# On the device: JETFLEET_GID=$(getent group jetfleet | cut -d: -f3) docker compose up --build
# The container needs no GPU runtime, since the model runs in the device's serving process.
services:
  camera:
    build:
      context: ../..
      dockerfile: examples/container/Dockerfile
    command: ["python", "camera.py", "detector", "/dev/video0"]
    user: "1000:1000"
    group_add: ["${JETFLEET_GID:?Set it to the number of the group jetfleet}", "video"]
    devices: ["/dev/video0"]
    volumes:
      # The folder and not its sockets, which are replaced when the serving process restarts.
      - /run/jetfleet:/var/lib/jetfleet-agent/run:ro
    restart: unless-stopped
