"""Trees of numpy arrays, and numpy's namespace over them: `import treetensor_cy.numpy as tnp`."""

import numpy as _np

from .._facade.namespace import mirror as _mirror
from ._operations import is_array_function as _is_array_function
from ._operations import wrap_function as _wrap_function
from ._tree import array, asarray, ndarray

__all__ = ["array", "asarray", "ndarray"]
__getattr__, __dir__ = _mirror(globals(), [_np], _wrap_function, _is_array_function)
