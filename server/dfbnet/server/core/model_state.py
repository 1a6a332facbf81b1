"""What a served model keeps from one version to the next."""

from dfbnet.engines.audit.ledger import Ledger
from dfbnet.engines.bundle.bundle import Bundle
from dfbnet.engines.learning.traffic_folder import TrafficFolder
from dfbnet.server.core.history import History
from dfbnet.server.core.learning import Learning
from dfbnet.server.core.sample_folder import SampleFolder
from dfbnet.server.settings import DAY, MIB, Settings


class ModelState:
    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        self.history = History()
        self.samples: SampleFolder | None = None
        self.learning: Learning | None = None
        accounts = None
        if parent := settings.learn or settings.sample_folder:
            folder = TrafficFolder.within(parent, bundle.manifest.name)
            each = settings.sample_mib * MIB / len(settings.bundles)
            self.samples = SampleFolder(
                folder, each, settings.sample_rate, bool(settings.learn), settings.sample_days * DAY
            )
            if settings.learn:
                self.learning = Learning(bundle, self.samples, settings)
            # A shadow changes no answer, and must not spend the real account.
            if settings.steers(bundle.manifest.task) and not settings.shadow:
                accounts = folder.state
        self.ledger = Ledger(accounts)

    def look(self) -> bool:
        """It waits for the disk. Returns whether a new version should go live."""
        self.ledger.flush()
        if self.samples:
            self.samples.expire()
        return bool(self.learning and self.learning.look())

    def close(self) -> None:
        if self.samples:
            self.samples.close()
        self.ledger.close()
