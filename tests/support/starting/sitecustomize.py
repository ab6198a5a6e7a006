"""Python imports this in each process that the tests start, unless an earlier folder on its path has one too."""

import quick_start  # noqa: F401
