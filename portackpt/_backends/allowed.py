"""What a file may name without `trusted`. Every entry is spelled out; no prefix allows anything.

An entry must be harmless whatever it is called with, and with any attributes that its kind's
`validate` lets through. Before adding one, read its code for getattr and setattr with a name that
is data.
"""

from __future__ import annotations

from .._engine.trust import DEFAULT

_NAMES = {
    "builtins": "bool bytes complex dict float frozenset int list set str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "numpy": """
        bool_ complex64 complex128 float16 float32 float64 int8 int16 int32 int64 uint8 uint16
        uint32 uint64
    """,
    "torch": "abs exp log log_softmax relu selu sigmoid sin cos softmax square tanh",
    "torch.amp": "GradScaler",
    "torch.amp.grad_scaler": "_refresh_per_optimizer_state",
    "torch.cpu.amp": "GradScaler",
    "torch.cuda.amp": "GradScaler",
    "torch.torch_version": "TorchVersion",
    "torch.nn": """
        AdaptiveAvgPool1d AdaptiveAvgPool2d AdaptiveAvgPool3d AdaptiveLogSoftmaxWithLoss
        AdaptiveMaxPool1d AdaptiveMaxPool2d AdaptiveMaxPool3d AlphaDropout AvgPool1d AvgPool2d
        AvgPool3d BCELoss BCEWithLogitsLoss BatchNorm1d BatchNorm2d BatchNorm3d Bilinear CELU
        CTCLoss ChannelShuffle CircularPad1d CircularPad2d CircularPad3d ConstantPad1d
        ConstantPad2d ConstantPad3d Container Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d
        ConvTranspose3d CosineEmbeddingLoss CosineSimilarity CrossEntropyLoss CrossMapLRN2d Dropout
        Dropout1d Dropout2d Dropout3d ELU Embedding EmbeddingBag FeatureAlphaDropout Flatten Fold
        FractionalMaxPool2d FractionalMaxPool3d GELU GLU GRU GRUCell GaussianNLLLoss GroupNorm
        Hardshrink Hardsigmoid Hardswish Hardtanh HingeEmbeddingLoss HuberLoss Identity
        InstanceNorm1d InstanceNorm2d InstanceNorm3d KLDivLoss L1Loss LPPool1d LPPool2d LPPool3d
        LSTM LSTMCell LayerNorm LazyBatchNorm1d LazyBatchNorm2d LazyBatchNorm3d LazyConv1d
        LazyConv2d LazyConv3d LazyConvTranspose1d LazyConvTranspose2d LazyConvTranspose3d
        LazyInstanceNorm1d LazyInstanceNorm2d LazyInstanceNorm3d LazyLinear LeakyReLU Linear
        LinearCrossEntropyLoss LinearCrossEntropyOptions LocalResponseNorm LogSigmoid LogSoftmax
        MSELoss MarginRankingLoss MaxPool1d MaxPool2d MaxPool3d MaxUnpool1d MaxUnpool2d MaxUnpool3d
        Mish Module ModuleDict ModuleList MultiLabelMarginLoss MultiLabelSoftMarginLoss
        MultiMarginLoss MultiheadAttention NLLLoss NLLLoss2d PReLU PairwiseDistance ParameterDict
        ParameterList PixelShuffle PixelUnshuffle PoissonNLLLoss RMSNorm RNN RNNBase RNNCell
        RNNCellBase RReLU ReLU ReLU6 ReflectionPad1d ReflectionPad2d ReflectionPad3d
        ReplicationPad1d ReplicationPad2d ReplicationPad3d SELU Sequential SiLU Sigmoid
        SmoothL1Loss SoftMarginLoss Softmax Softmax2d Softmin Softplus Softshrink Softsign
        SyncBatchNorm Tanh Tanhshrink Threshold Transformer TransformerDecoder
        TransformerDecoderLayer TransformerEncoder TransformerEncoderLayer TripletMarginLoss
        TripletMarginWithDistanceLoss Unflatten Unfold Upsample UpsamplingBilinear2d
        UpsamplingNearest2d ZeroPad1d ZeroPad2d ZeroPad3d
    """,
    "torch.nn.functional": """
        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_softmax
        logsigmoid mish relu relu6 rrelu selu sigmoid silu softmax softmin softplus softshrink
        softsign tanh tanhshrink
    """,
    "torch.nn.modules.lazy": "LazyModuleMixin._infer_parameters LazyModuleMixin._lazy_load_hook",
    "torch.nn.modules.linear": "NonDynamicallyQuantizableLinear",
    "torch.nn.utils.parametrizations": "_OrthMaps _Orthogonal _SpectralNorm _WeightNorm",
    "torch.nn.utils.parametrize": "ParametrizationList",
    "torch.nn.utils.prune": """
        CustomFromMask Identity L1Unstructured LnStructured PruningContainer RandomStructured
        RandomUnstructured
    """,
    "torch.nn.utils.rnn": "PackedSequence",
    "torch.nn.utils.spectral_norm": """
        SpectralNorm SpectralNormLoadStateDictPreHook SpectralNormStateDictHook
    """,
    "torch.nn.utils.weight_norm": "WeightNorm",
    "torch.optim": """
        ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam Optimizer RAdam RMSprop
        Rprop SGD SparseAdam
    """,
    "torch.optim.lr_scheduler": """
        ChainedScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR
        CyclicLR._exp_range_scale_fn CyclicLR._triangular2_scale_fn CyclicLR._triangular_scale_fn
        ExponentialLR LambdaLR LinearLR MultiStepLR MultiplicativeLR OneCycleLR PolynomialLR
        ReduceLROnPlateau SequentialLR StepLR
    """,
    "torch.optim.swa_utils": "AveragedModel SWALR SWALR._cosine_anneal SWALR._linear_anneal",
}

DEFAULT.homes = {
    f"{module}.{name}": f"{module}:{name}" for module in _NAMES for name in _NAMES[module].split()
}

# These may only be rebuilt. Called, they would make an object that has not been validated.
DEFAULT.never_called = ("torch.nn.ParameterDict", "torch.nn.utils.")
# Some of torch's own modules run source code when they are rebuilt.
DEFAULT.closed = ("torch",)
