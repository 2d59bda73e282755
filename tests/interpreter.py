"""Imported for its effect: without a GPU, kernels run in Triton's interpreter."""

import os
from importlib.util import find_spec

import torch

if not torch.cuda.is_available() and find_spec("triton"):
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime import interpreter

    def patch_with_index(tensor, scope, patch=interpreter._patch_lang_tensor):
        """The interpreter calls `int` on arrays of one element, which NumPy 2.4 refuses."""
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index
