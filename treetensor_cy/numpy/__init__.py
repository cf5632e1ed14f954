"""Trees of numpy arrays, and numpy's namespace over them: `import treetensor_cy.numpy as tnp`."""

import numpy as _np

from .._tree.namespace import mirror as _mirror
from ._tree import array, asarray, ndarray
from ._tree import is_array_function as _is_array_function
from ._tree import wrap_function as _wrap_function

__all__ = ["array", "asarray", "ndarray"]
__getattr__, __dir__ = _mirror(globals(), [_np], _wrap_function, _is_array_function)
