FROM python:3.12-slim
COPY agent/jetfleet_client /tmp/jetfleet_client
RUN pip install --no-cache-dir /tmp/jetfleet_client opencv-python-headless
WORKDIR /app
COPY examples/camera.py .
