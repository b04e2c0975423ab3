"""Formulas: fixed steps of arithmetic, written as Python expressions, which every back end runs as written.

A formula works on rows. A value has one number for each element of a row, or one for the whole row.
"""

from roundonce._core.formulas.derivatives import *  # noqa: F403
from roundonce._core.formulas.opcodes import *  # noqa: F403
from roundonce._core.formulas.pieces import *  # noqa: F403
from roundonce._core.formulas.recording import *  # noqa: F403
from roundonce._core.formulas.values import *  # noqa: F403
