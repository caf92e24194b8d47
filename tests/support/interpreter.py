"""Triton's interpreter, for a process that has set TRITON_INTERPRET before it imports this."""

from triton.runtime import interpreter


def allow_numpy_2_4():
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 removed."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch
