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

    patched = set()

    def patch_once(fn, patch=interpreter._patch_lang):
        """The interpreter patches the language anew at each inner call. Once a launch will do."""
        if fn not in patched:
            patched.add(fn)
            return patch(fn)

    def launch(*args, run=interpreter.GridExecutor.__call__, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    def convert(x, source, target, rounding, convert=interpreter._convert_float):
        """The interpreter's own fp8 drops the carry when it rounds up, and knows no NaN."""
        if target.is_fp8e4nv():
            return torch.tensor(x).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source.is_fp8e4nv():
            wide = torch.tensor(x).view(torch.float8_e4m3fn).float().numpy()
            return wide.astype(interpreter._get_np_dtype(target))
        return convert(x, source, target, rounding)

    interpreter._convert_float = convert
    interpreter._patch_lang_tensor = patch_with_index
    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch
    # Outside debug mode, it computes a check for overflow and then drops the result.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )
