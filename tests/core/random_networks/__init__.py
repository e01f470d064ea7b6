"""Random networks in every format, against float64 central differences of the original. See CONTRIBUTING.md."""

import os

# onnxruntime reports home by default, and a long run imports it without pytest's help.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
