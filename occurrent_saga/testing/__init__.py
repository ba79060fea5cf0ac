"""Testing sagas with no store, thread or sleep, and testing stores."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ..model.diagram import Diagram, diagram
from ..model.extras import lazy_exports
from .backtests import Backtest, Difference, Issued, backtest
from .moves import To
from .scenarios import Scenario, scenario
from .trace import Trace

# These need an extra, so they are loaded when first asked for.
if TYPE_CHECKING:
    from .contract import StoreContract
    from .proving import Proof, prove
    from .search import Coverage, explore, traces
else:
    __getattr__, _ = lazy_exports(
        __name__,
        {
            ".contract": ("StoreContract",),
            ".proving": ("Proof", "prove"),
            ".search": ("Coverage", "explore", "traces"),
        },
    )

__all__ = [
    "Backtest",
    "Coverage",
    "Diagram",
    "Difference",
    "Issued",
    "Proof",
    "Scenario",
    "StoreContract",
    "To",
    "Trace",
    "backtest",
    "diagram",
    "explore",
    "prove",
    "scenario",
    "traces",
]

# So that `import *` works without the solver.
if not TYPE_CHECKING and find_spec("crosshair") is None:
    __all__.remove("Proof")
    __all__.remove("prove")
