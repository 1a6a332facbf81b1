"""What a served model keeps from one version to the next."""

from dfbnet.engines.budget.budget_file import BudgetFile, subject_of
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.bundle.goal import Goal
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.server.core.history import History
from dfbnet.server.learning.coordinator import LearningCoordinator
from dfbnet.server.learning.sampler import TrafficSampler
from dfbnet.server.settings import DAY, MIB, Settings


class ModelState:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.history = History()
        self.samples: TrafficSampler | None = None
        self.learning: LearningCoordinator | None = None
        self._is_shadow = settings.shadow
        self._budgets: dict[str, BudgetFile] = {}
        if parent := settings.learn or settings.sample_folder:
            folder = TrafficFolder.within(parent, bundle.manifest.name)
            each = settings.sample_mib * MIB / len(settings.bundles)
            self.samples = TrafficSampler(
                folder, each, settings.sample_rate, bool(settings.learn), settings.sample_days * DAY
            )
            if settings.learn:
                self.learning = LearningCoordinator(bundle, self.samples, settings)

    def budget_file(self, bundle: Bundle, goal: Goal) -> BudgetFile:
        """Versions share a file for as long as the full model and the goal stay the same."""
        if (subject := subject_of(bundle.manifest, goal)) not in self._budgets:
            sample = self.samples.folder.state if self.samples else None
            # A shadow changes no answer, and must not spend the real budget.
            self._budgets[subject] = (
                BudgetFile()
                if self._is_shadow
                else BudgetFile.of("serve", bundle.folder, bundle.manifest, goal, sample)
            )
        return self._budgets[subject]

    def poll(self) -> bool:
        """Blocks on the disk. Returns whether a new version should go live."""
        if self.samples:
            self.samples.expire()
        return bool(self.learning and self.learning.poll())

    def close(self) -> None:
        if self.learning:
            self.learning.stop_learner()
        if self.samples:
            self.samples.close()
        for file in self._budgets.values():
            file.close()
