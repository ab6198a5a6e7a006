"""Triton's interpreter spends most of its time on its own books. It computes the same without that."""

import dataclasses
import functools
import os


@functools.cache
def speed_up_the_interpreter():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.language import core
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, and then ignores the result unless it is debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    # It builds a table of types for each value.
    numpy_type = functools.cache(interpreter._get_np_dtype)
    interpreter._get_np_dtype = lambda kind: numpy_type(core.uint64 if kind.scalar.is_ptr() else kind.scalar)
    _patch_the_language_once(interpreter)
    _describe_each_type_once(core)


def _patch_the_language_once(interpreter):
    """And not for each launch and each call within it. This process compiles nothing, so none has to be undone."""

    @functools.cache
    def patch_once(function, patch=interpreter._patch_lang):
        patch(function)
        return interpreter._LangPatchScope()

    def call(helper, *arguments, **named):
        patch_once(helper.fn)
        return helper.rewrite()(*arguments, **named)

    interpreter._patch_lang, interpreter.InterpretedFunction.__call__ = patch_once, call


def _describe_each_type_once(core):
    """Each value would get a new shape, which is checked, named and given a type of its own."""
    blocks, tensors = {}, {}

    def init_block(self, element_ty, shape, init=core.block_type.__init__):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            init(self, element_ty, shape)
            blocks[key] = vars(self).copy()
        vars(self).update(blocks[key])

    def init_tensor(self, handle, type, init=core.tensor.__init__):
        if type.name not in tensors:
            init(self, None, type)
            tensors[type.name] = vars(self).copy()
        vars(self).update(tensors[type.name], handle=handle)

    core.block_type.__init__, core.tensor.__init__ = init_block, init_tensor
