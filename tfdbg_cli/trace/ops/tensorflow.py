"""The kind of each TensorFlow op. Dumps are read with this too, so it imports no TensorFlow."""

from tfdbg_cli.trace.ops.kinds import OpKind, kinds_by_op

_KINDS = kinds_by_op(
    {
        OpKind.ADD: "Add AddV2 AddN AssignAdd AssignAddVariableOp",
        OpKind.SUBTRACT: "Sub AssignSub AssignSubVariableOp",
        OpKind.MULTIPLY: "Mul",
        OpKind.DIVIDE: "Div RealDiv FloorDiv TruncateDiv FloorMod Mod TruncateMod Xdivy",
        OpKind.RECIPROCAL: "Reciprocal Inv",
        OpKind.POWER: "Pow",
        OpKind.SQRT: "Sqrt",
        OpKind.RSQRT: "Rsqrt",
        OpKind.LOG: "Log",
        OpKind.LOG1P: "Log1p",
        OpKind.EXP: "Exp Expm1 Sinh Cosh",
        OpKind.UNIT_DOMAIN: "Asin Acos Atanh Erfinv",
        OpKind.SATURATING: "Sigmoid Tanh Erf Erfc Softsign",
        OpKind.CAST: "Cast",
        OpKind.QUANTIZE: "QuantizeV2 UniformQuantize",
        OpKind.DEQUANTIZE: "Dequantize UniformDequantize",
        OpKind.SELECT: "SelectV2",
        OpKind.ELEMENTWISE: (
            "Abs Acosh Asinh Atan Atan2 Ceil ClipByValue Cos Digamma DivNoNan Elu EluGrad Equal Floor Greater "
            "GreaterEqual IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma LogicalAnd LogicalNot "
            "LogicalOr Maximum Minimum MulNoNan Neg NotEqual ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round "
            "RsqrtGrad Selu SeluGrad SigmoidGrad Sign Sin Softplus SoftplusGrad SqrtGrad Square SquaredDifference "
            "Tan TanhGrad Xlog1py Xlogy"
        ),
        OpKind.REDUCE: "Sum Mean Prod Max Min All Any EuclideanNorm",
        OpKind.SOFTMAX: "Softmax LogSoftmax",
        OpKind.NORMALIZE: "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3",
        OpKind.MATMUL: "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3",
        OpKind.CONVOLUTION: "Conv Conv2D Conv3D DepthwiseConv2dNative",
        OpKind.RESHAPE: (
            "CheckNumerics CheckNumericsV2 DeepCopy EnsureShape Enter Exit ExpandDims Identity NextIteration "
            "PlaceholderWithDefault PreventGradient ReadVariableOp Reshape Snapshot Squeeze StopGradient"
        ),
        OpKind.TRANSPOSE: "Transpose ReverseV2 Roll DepthToSpace SpaceToDepth",
        OpKind.MOVE: (
            "BroadcastTo Concat ConcatV2 DynamicPartition DynamicStitch Gather GatherNd GatherV2 IdentityN MirrorPad "
            "Pack Pad PadV2 ResourceGather ResourceGatherNd ReverseSequence Slice Split SplitV StridedSlice "
            "StridedSliceGrad TensorScatterUpdate Tile Unpack"
        ),
        OpKind.CONSTANT: "Const HostConst OnesLike ZerosLike",
        OpKind.RANDOM: (
            "Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoisson RandomPoissonV2 RandomShuffle "
            "RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal"
        ),
        OpKind.STATEFUL: (
            "EagerPyFunc IteratorGetNext IteratorGetNextAsOptional IteratorGetNextSync PrintV2 PyFunc "
            "QueueDequeueManyV2 QueueDequeueUpToV2 QueueDequeueV2 QueueEnqueueManyV2 QueueEnqueueV2"
        ),
        OpKind.CONTROL: (
            "Case If PartitionedCall StatefulPartitionedCall StatelessCase StatelessIf StatelessWhile While"
        ),
    }
)
# Fill copies its second input, which is nearly always a literal. Select and BiasAdd do not always broadcast as numpy
# does, which an adapter that knows the shapes must check.
_KINDS |= {"Fill": OpKind.MOVE, "Select": OpKind.SELECT, "BiasAdd": OpKind.ADD}


def op_kind_of(op: str) -> OpKind:
    """Also knows an op by the name that oneDNN's rewrite gives it in a dump, such as `_MklNativeConv2D`."""
    return _KINDS.get(op.removeprefix("_Mkl").removeprefix("Native"), OpKind.OTHER)
