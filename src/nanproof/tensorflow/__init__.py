"""nanproof for TensorFlow.

``array_api`` is the array API standard over TensorFlow's tensors, for any library that takes an
``xp``. It is the module that `nanproof.array_namespace` returns for a tensor.
"""

import sys

from nanproof._backends.tensorflow import namespace as array_api

__all__ = ["array_api"]

# As `os` does for `os.path`, so that `import nanproof.tensorflow.array_api` finds the same module.
sys.modules[f"{__name__}.array_api"] = array_api
sys.modules[f"{__name__}.array_api.linalg"] = array_api.linalg
