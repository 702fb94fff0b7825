"""How far a model can be trusted: reports, prediction bands and their plots."""

from torchsysid.validation import plots
from torchsysid.validation.comparison import Comparison, compare
from torchsysid.validation.frf import FrequencyResponse
from torchsysid.validation.report import Report, validate
from torchsysid.validation.uncertainty import Bands, bands

__all__ = [
    "Bands",
    "Comparison",
    "FrequencyResponse",
    "Report",
    "bands",
    "compare",
    "plots",
    "validate",
]
