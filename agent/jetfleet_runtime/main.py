"""`python -I runtime.pyz COMMAND SETTINGS ARGUMENT`, as the agent runs it."""

import faulthandler
import json
import os
import sys

from jetfleet_runtime import jobs, serve
from jetfleet_runtime.backend import Settings


def main() -> None:
    faulthandler.enable()
    command, settings, argument = sys.argv[1], Settings(**json.loads(sys.argv[2])), sys.argv[3]
    if settings.site:
        # One folder for each Python, so that a new system Python never loads the old one's pycuda.
        # It comes first, since that pycuda was compiled for the NumPy beside it.
        sys.path.insert(1, os.path.join(settings.site, "python{}.{}".format(*sys.version_info)))
    status = serve.serve(settings, argument) if command == "serve" else jobs.perform(command, settings, argument)
    sys.stderr.flush()
    # TensorRT and pycuda can crash or abort when the interpreter tears them down in its own order.
    os._exit(status)
