"""The attacks that the audit mounts. A new one subclasses `RowAttack`, and is listed here."""

from unskew.audit.attacks.attack import RowAttack
from unskew.audit.attacks.division import Division
from unskew.audit.attacks.histograms import HistogramReading
from unskew.audit.attacks.matching import Matching, RareInputs
from unskew.audit.attacks.recital import Recital
from unskew.audit.attacks.secret_gradient import SecretGradient
from unskew.audit.attacks.stored_files import StoredFiles
from unskew.audit.attacks.subtraction import Subtraction

ATTACKS: tuple[RowAttack, ...] = (
    Division(),
    Matching(),
    RareInputs(),
    Subtraction(),
    HistogramReading(),
    StoredFiles(),
    Recital(),
    SecretGradient(),
)
