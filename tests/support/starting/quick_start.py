"""Spares each process of the tests the work that libraries do over and over. It changes nothing in Baton."""

import gc
import marshal
import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader

from quick_interpreter import speed_up_the_interpreter


def _scan_once(import_utils):
    """Importing transformers reads all its models' files, twice, for their names. That is half of a server's start."""
    scan = getattr(import_utils, "create_import_structure_from_path", None)
    models = os.path.join(*sys.modules["transformers"].__path__, "models")

    def remembered(path):
        if str(path) not in (models, os.path.join(models, "__init__.py")):
            return scan(path)
        saved = os.path.join(os.environ["BATON_TEST_SCANS"], models.replace(os.sep, "-"))
        if not os.path.exists(saved):
            with open(own := f"{saved}.{os.getpid()}", "wb") as file:
                marshal.dump(scan(path), file)
            os.rename(own, saved)
        with open(saved, "rb") as file:
            return marshal.loads(file.read())

    if scan and "BATON_TEST_SCANS" in os.environ:
        import_utils.create_import_structure_from_path = remembered


_AFTER_IMPORT = {"transformers.utils.import_utils": _scan_once, "triton": lambda _: speed_up_the_interpreter()}


class _Loader(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        _AFTER_IMPORT[self.name](module)


class _Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name == "torch":
            # Collections would be a third of importing it.
            gc.set_threshold(100_000)
        if name in _AFTER_IMPORT and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _Loader(name, spec.origin)
            return spec
        return None


sys.meta_path.insert(0, _Finder)
