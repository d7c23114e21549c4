"""Plans and launches, behind one `Engine`. The public classes use only the names below."""

from ..compiler.keeper import NARROW_FROM
from ..compiler.operands import GRAD, Role
from ..compiler.precision import (
    CORRECTION,
    MASTER,
    PRECISIONS,
    STATE_BITS,
    corrected,
    with_correction,
)
from ..compiler.program import AnyRule, Programs, Transform, given_to
from ..storage.hypers import Group, is_zero
from ..storage.sharding import is_distributed
from ..storage.slot import check_dtype, parameter_name
from ..storage.watch import Contents, Forms
from .arrangement import check_counts, program_for
from .compile_mode import Compile
from .engine import Engine, refuse_tracing
from .explain import explain
from .gradient_rule import GradientRule
from .inputs import Algorithm, SparseSupport, StepInputs
