"""The compiled engine on the CPU, for series with one predictor."""

from .. import tuning
from ..base import Engine, Windows
from ..formulas.local_fit import PassSpec
from ..geometry import Points, Span, WindowInputs
from .launcher import CpuLauncher
from .row_ops import CpuRowOps
from .ties import MergedWindows, has_many_ties
from .windows import CpuContext, build_unmerged_windows


class CpuEngine(Engine):
    """`uses_running_sums` applies to an entire job, so that the job needs one compiled pass."""

    max_cached_targets = tuning.MAX_CPU_CACHED_TARGETS

    def __init__(self, uses_running_sums: bool, thread_count: int = 1) -> None:
        self.uses_running_sums, self.launcher = uses_running_sums, CpuLauncher(thread_count)
        super().__init__(CpuRowOps(self.launcher))

    def find_windows(
        self, points: Points, targets: Points, span: Span, pass_spec: PassSpec
    ) -> Windows:
        uses_running_sums = self.uses_running_sums and pass_spec.is_polynomial
        context = CpuContext(self, self.launcher, uses_running_sums)
        build_windows = MergedWindows if has_many_ties(points) else build_unmerged_windows
        return build_windows(context, WindowInputs(points, targets, span, pass_spec))
