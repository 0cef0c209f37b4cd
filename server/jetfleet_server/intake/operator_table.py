"""Which TensorRT release first parses each ONNX operator. `limits` has the forms of them that are refused.

From NVIDIA's operator tables and parser changelog. Tests hold it to the real parsers that they can run. A standard
operator from opset 17 or earlier that is not named here is in every release from 8.0.
"""

from jetfleet_protocol.encoding import Value
from jetfleet_protocol.manifest import Release
from jetfleet_server.intake.limits import LIMITS, OLDEST

LAST_OPSET_OF_8 = 17
DOCUMENTED_OPSETS: dict[Release, int] = {(8, 0): 13, (8, 4): LAST_OPSET_OF_8, (10, 0): 20, (10, 15): 24}

_ADDED: dict[Release, str] = {
    OLDEST: "ImageScaler ParametricSoftplus ScaledTanh",
    (8, 2): "Einsum GatherND IsNaN Round Scatter ScatterElements ScatterND Sign",
    (8, 4): "HardSwish Shrink Xor",
    (8, 5): "GridSample MeanVarianceNormalization Mod NonMaxSuppression NonZero OneHot RandomNormal "
    "RandomNormalLike RoiAlign Trilu",
    (8, 6): "GroupNormalization IsInf LayerNormalization",
    (10, 0): "CastLike Gelu Hardmax Mish",
    (10, 1): "DeformConv",
    (10, 14): "Attention",
    (10, 15): "RMSNormalization RotaryEmbedding TensorScatter",
}
SINCE = {operator: release for release, operators in _ADDED.items() for operator in operators.split()}
# TensorRT 11 has these, and which release of 10 brought them is not known.
DURING_10 = frozenset({"BlackmanWindow", "HammingWindow", "HannWindow", "STFT", "Swish"})
INTEGER_QUANTISED = frozenset({"ConvInteger", "DynamicQuantizeLinear", "MatMulInteger", "QLinearConv", "QLinearMatMul"})
NEVER = INTEGER_QUANTISED | frozenset(
    """Bernoulli BitShift Compress ConcatFromSequence DFT Det MaxRoiPool MaxUnpool MelWeightMatrix Multinomial
    NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty
    SequenceErase SequenceInsert SequenceLength SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringNormalizer
    TfIdfVectorizer Unique""".split()  # noqa: SIM905
)
# Plugins that come with every TensorRT up to 10. Later releases drop some.
STOCK_PLUGINS = frozenset(
    {"BatchedNMS_TRT", "BatchedNMSDynamic_TRT", "EfficientNMS_TRT", "GridAnchor_TRT", "NMS_TRT", "NMSDynamic_TRT"}
)


class Use(Value):
    """An operator, or one form of it, with the first node that uses it."""

    operator: str
    node: str
    count: int = 1
    form: str | None = None
    introduced: int | None = None  # the opset that brought it; None for one outside the standard
    domain: str = ""

    @property
    def since(self) -> Release | None:
        if self.form:
            return LIMITS[self.form].since if self.form in LIMITS else OLDEST
        if self.operator in DURING_10:
            return (11, 0)
        usual = self.introduced is not None and self.introduced <= LAST_OPSET_OF_8 and self.operator not in NEVER
        return SINCE.get(self.operator, OLDEST if usual else None)


class OperatorUsage(Value):
    """What one graph uses. It holds facts only, so that a later release's tables apply to it too."""

    opset: int
    uses: tuple[Use, ...]


class Survey(Value):
    graphs: dict[str, OperatorUsage]  # by purpose
    runs_on_cpu: bool
