"""The files that come with a model, as people have them. Nothing here needs the onnx package, or unpickles."""
