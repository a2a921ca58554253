"""Every private or version-dependent use of torch and Lightning."""

import importlib
import sys

if "pytorch_lightning" in sys.modules and "lightning" not in sys.modules:
    # Both packages log through one shared slot, which the last import takes. The user's keeps it.
    _shared = vars(importlib.import_module("lightning_utilities.core.rank_zero"))
    _logger = _shared["log"]
    importlib.import_module("lightning.pytorch")
    _shared["log"] = _logger
