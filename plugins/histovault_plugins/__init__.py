"""The built-in plugins. They use the same entry points and public names as anyone else's."""

import os

# The Hugging Face client reads this when it is first imported, which any module here may cause.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
