"""What TensorFlow's ops mean. Dumps are read with this too, so it imports no TensorFlow."""

from tfdbg_cli.trace.meaning import Meaning, meanings_by_op

_MEANINGS = meanings_by_op(
    {
        Meaning.ADD: "Add AddV2 AddN AssignAdd AssignAddVariableOp",
        Meaning.SUBTRACT: "Sub AssignSub AssignSubVariableOp",
        Meaning.MULTIPLY: "Mul",
        Meaning.DIVIDE: "Div RealDiv FloorDiv TruncateDiv FloorMod Mod TruncateMod Xdivy",
        Meaning.RECIPROCAL: "Reciprocal Inv",
        Meaning.POWER: "Pow",
        Meaning.SQRT: "Sqrt",
        Meaning.RSQRT: "Rsqrt",
        Meaning.LOG: "Log",
        Meaning.LOG1P: "Log1p",
        Meaning.EXP: "Exp Expm1 Sinh Cosh",
        Meaning.UNIT_DOMAIN: "Asin Acos Atanh Erfinv",
        Meaning.SQUASH: "Sigmoid Tanh Erf Erfc Softsign",
        Meaning.CAST: "Cast",
        Meaning.QUANTIZE: "QuantizeV2 UniformQuantize",
        Meaning.DEQUANTIZE: "Dequantize UniformDequantize",
        Meaning.SELECT: "SelectV2",
        Meaning.ELEMENTWISE: (
            "Abs Acosh Asinh Atan Atan2 Ceil ClipByValue Cos Digamma DivNoNan Elu EluGrad Equal Floor Greater "
            "GreaterEqual IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma LogicalAnd LogicalNot "
            "LogicalOr Maximum Minimum MulNoNan Neg NotEqual ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round "
            "RsqrtGrad Selu SeluGrad SigmoidGrad Sign Sin Softplus SoftplusGrad SqrtGrad Square SquaredDifference "
            "Tan TanhGrad Xlog1py Xlogy"
        ),
        Meaning.REDUCE: "Sum Mean Prod Max Min All Any EuclideanNorm",
        Meaning.SOFTMAX: "Softmax LogSoftmax",
        Meaning.NORMALIZE: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
        Meaning.MATMUL: "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3",
        Meaning.CONVOLUTION: "Conv Conv2D Conv3D DepthwiseConv2dNative",
        Meaning.RESHAPE: (
            "CheckNumerics CheckNumericsV2 DeepCopy EnsureShape Enter Exit ExpandDims Identity NextIteration "
            "PlaceholderWithDefault PreventGradient ReadVariableOp Reshape Snapshot Squeeze StopGradient"
        ),
        Meaning.TRANSPOSE: "Transpose ReverseV2 Roll DepthToSpace SpaceToDepth",
        Meaning.MOVE: (
            "BroadcastTo Concat ConcatV2 DynamicPartition DynamicStitch Gather GatherNd GatherV2 IdentityN MirrorPad "
            "Pack Pad PadV2 ResourceGather ResourceGatherNd ReverseSequence Slice Split SplitV StridedSlice "
            "StridedSliceGrad TensorScatterUpdate Tile Unpack"
        ),
        Meaning.CONSTANT: "Const HostConst OnesLike ZerosLike",
        Meaning.RANDOM: (
            "Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoisson RandomPoissonV2 RandomShuffle "
            "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal"
        ),
        Meaning.STATEFUL: (
            "EagerPyFunc IteratorGetNext IteratorGetNextAsOptional IteratorGetNextSync PrintV2 PyFunc "
            "QueueDequeueManyV2 QueueDequeueUpToV2 QueueDequeueV2 QueueEnqueueManyV2 QueueEnqueueV2"
        ),
        Meaning.CONTROL: (
            "Case If PartitionedCall StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile While"
        ),
    }
)
# Fill copies its second input, which is nearly always a literal. Select and BiasAdd do not always broadcast as numpy
# does, which an adapter that knows the shapes must check.
_MEANINGS |= {"Fill": Meaning.MOVE, "Select": Meaning.SELECT, "BiasAdd": Meaning.ADD}


def meaning_of(op: str) -> Meaning:
    """Also knows an op by the name that oneDNN's rewrite gives it in a dump, such as `_MklNativeConv2D`."""
    return _MEANINGS.get(op.removeprefix("_Mkl").removeprefix("Native"), Meaning.OTHER)
