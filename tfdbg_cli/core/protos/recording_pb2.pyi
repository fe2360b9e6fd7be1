from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Envelope(_message.Message):
    __slots__ = ("format_version", "head", "body", "crc32")
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    HEAD_FIELD_NUMBER: _ClassVar[int]
    BODY_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    format_version: int
    head: bytes
    body: bytes
    crc32: int
    def __init__(self, format_version: _Optional[int] = ..., head: _Optional[bytes] = ..., body: _Optional[bytes] = ..., crc32: _Optional[int] = ...) -> None: ...

class Header(_message.Message):
    __slots__ = ("writer", "rank", "world_size", "values_withheld", "source_withheld", "writes_ending", "light")
    WRITER_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    VALUES_WITHHELD_FIELD_NUMBER: _ClassVar[int]
    SOURCE_WITHHELD_FIELD_NUMBER: _ClassVar[int]
    WRITES_ENDING_FIELD_NUMBER: _ClassVar[int]
    LIGHT_FIELD_NUMBER: _ClassVar[int]
    writer: str
    rank: int
    world_size: int
    values_withheld: bool
    source_withheld: bool
    writes_ending: bool
    light: bool
    def __init__(self, writer: _Optional[str] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., values_withheld: _Optional[bool] = ..., source_withheld: _Optional[bool] = ..., writes_ending: _Optional[bool] = ..., light: _Optional[bool] = ...) -> None: ...

class Ending(_message.Message):
    __slots__ = ("status", "error", "first_fault", "unseen", "runs")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FIRST_FAULT_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    status: int
    error: str
    first_fault: int
    unseen: _containers.RepeatedCompositeFieldContainer[Unseen]
    runs: int
    def __init__(self, status: _Optional[int] = ..., error: _Optional[str] = ..., first_fault: _Optional[int] = ..., unseen: _Optional[_Iterable[_Union[Unseen, _Mapping]]] = ..., runs: _Optional[int] = ...) -> None: ...

class RankState(_message.Message):
    __slots__ = ("rank", "world_size", "step", "file", "line", "function", "code", "collective", "activity", "stalled", "time")
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVE_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    rank: int
    world_size: int
    step: int
    file: str
    line: int
    function: str
    code: str
    collective: PendingCollective
    activity: str
    stalled: float
    time: float
    def __init__(self, rank: _Optional[int] = ..., world_size: _Optional[int] = ..., step: _Optional[int] = ..., file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., code: _Optional[str] = ..., collective: _Optional[_Union[PendingCollective, _Mapping]] = ..., activity: _Optional[str] = ..., stalled: _Optional[float] = ..., time: _Optional[float] = ...) -> None: ...

class PendingCollective(_message.Message):
    __slots__ = ("name", "members", "group", "sequence", "operands", "repeats")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_FIELD_NUMBER: _ClassVar[int]
    name: str
    members: _containers.RepeatedScalarFieldContainer[int]
    group: str
    sequence: int
    operands: str
    repeats: int
    def __init__(self, name: _Optional[str] = ..., members: _Optional[_Iterable[int]] = ..., group: _Optional[str] = ..., sequence: _Optional[int] = ..., operands: _Optional[str] = ..., repeats: _Optional[int] = ...) -> None: ...

class Unseen(_message.Message):
    __slots__ = ("part", "reason", "cut_short")
    PART_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    part: str
    reason: str
    cut_short: bool
    def __init__(self, part: _Optional[str] = ..., reason: _Optional[str] = ..., cut_short: _Optional[bool] = ...) -> None: ...

class HealthBatch(_message.Message):
    __slots__ = ("replaces_earlier", "stride", "name_lists", "training", "evaluation")
    REPLACES_EARLIER_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    NAME_LISTS_FIELD_NUMBER: _ClassVar[int]
    TRAINING_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    replaces_earlier: bool
    stride: int
    name_lists: _containers.RepeatedCompositeFieldContainer[NameList]
    training: _containers.RepeatedCompositeFieldContainer[HealthEntry]
    evaluation: _containers.RepeatedCompositeFieldContainer[HealthEntry]
    def __init__(self, replaces_earlier: _Optional[bool] = ..., stride: _Optional[int] = ..., name_lists: _Optional[_Iterable[_Union[NameList, _Mapping]]] = ..., training: _Optional[_Iterable[_Union[HealthEntry, _Mapping]]] = ..., evaluation: _Optional[_Iterable[_Union[HealthEntry, _Mapping]]] = ...) -> None: ...

class NameList(_message.Message):
    __slots__ = ("names",)
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class HealthEntry(_message.Message):
    __slots__ = ("step", "run_number", "loss", "lr", "grad_norm", "skipped", "more_batches", "grad_norms", "weight_norms", "update_ratios", "dead_units", "recomputed")
    STEP_FIELD_NUMBER: _ClassVar[int]
    RUN_NUMBER_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    LR_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORM_FIELD_NUMBER: _ClassVar[int]
    SKIPPED_FIELD_NUMBER: _ClassVar[int]
    MORE_BATCHES_FIELD_NUMBER: _ClassVar[int]
    GRAD_NORMS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_NORMS_FIELD_NUMBER: _ClassVar[int]
    UPDATE_RATIOS_FIELD_NUMBER: _ClassVar[int]
    DEAD_UNITS_FIELD_NUMBER: _ClassVar[int]
    RECOMPUTED_FIELD_NUMBER: _ClassVar[int]
    step: int
    run_number: int
    loss: float
    lr: float
    grad_norm: float
    skipped: bool
    more_batches: int
    grad_norms: ByWeight
    weight_norms: ByWeight
    update_ratios: ByWeight
    dead_units: ByWeight
    recomputed: bool
    def __init__(self, step: _Optional[int] = ..., run_number: _Optional[int] = ..., loss: _Optional[float] = ..., lr: _Optional[float] = ..., grad_norm: _Optional[float] = ..., skipped: _Optional[bool] = ..., more_batches: _Optional[int] = ..., grad_norms: _Optional[_Union[ByWeight, _Mapping]] = ..., weight_norms: _Optional[_Union[ByWeight, _Mapping]] = ..., update_ratios: _Optional[_Union[ByWeight, _Mapping]] = ..., dead_units: _Optional[_Union[ByWeight, _Mapping]] = ..., recomputed: _Optional[bool] = ...) -> None: ...

class ByWeight(_message.Message):
    __slots__ = ("name_list_id", "figures")
    NAME_LIST_ID_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    name_list_id: int
    figures: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, name_list_id: _Optional[int] = ..., figures: _Optional[_Iterable[float]] = ...) -> None: ...

class RunHead(_message.Message):
    __slots__ = ("number", "runtime", "label", "finished", "error", "trouble", "collectives", "ended", "kind", "step")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TROUBLE_FIELD_NUMBER: _ClassVar[int]
    COLLECTIVES_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    number: int
    runtime: str
    label: str
    finished: bool
    error: str
    trouble: str
    collectives: _containers.RepeatedCompositeFieldContainer[Collective]
    ended: float
    kind: str
    step: int
    def __init__(self, number: _Optional[int] = ..., runtime: _Optional[str] = ..., label: _Optional[str] = ..., finished: _Optional[bool] = ..., error: _Optional[str] = ..., trouble: _Optional[str] = ..., collectives: _Optional[_Iterable[_Union[Collective, _Mapping]]] = ..., ended: _Optional[float] = ..., kind: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class Collective(_message.Message):
    __slots__ = ("group", "sequence", "execution_id", "sent_nonfinite")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_ID_FIELD_NUMBER: _ClassVar[int]
    SENT_NONFINITE_FIELD_NUMBER: _ClassVar[int]
    group: str
    sequence: int
    execution_id: int
    sent_nonfinite: bool
    def __init__(self, group: _Optional[str] = ..., sequence: _Optional[int] = ..., execution_id: _Optional[int] = ..., sent_nonfinite: _Optional[bool] = ...) -> None: ...

class RunBody(_message.Message):
    __slots__ = ("frames", "stacks", "nodes", "executions", "tensors", "own_executions", "own_tensors", "graph_node_ids", "feeds", "weights", "result_ids", "fetches_json", "is_callable_runner", "watched", "strict", "disagreement", "notices", "sources", "profile", "values", "reruns", "unseen", "variables", "light", "replayed")
    FRAMES_FIELD_NUMBER: _ClassVar[int]
    STACKS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    EXECUTIONS_FIELD_NUMBER: _ClassVar[int]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    OWN_EXECUTIONS_FIELD_NUMBER: _ClassVar[int]
    OWN_TENSORS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NODE_IDS_FIELD_NUMBER: _ClassVar[int]
    FEEDS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RESULT_IDS_FIELD_NUMBER: _ClassVar[int]
    FETCHES_JSON_FIELD_NUMBER: _ClassVar[int]
    IS_CALLABLE_RUNNER_FIELD_NUMBER: _ClassVar[int]
    WATCHED_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    DISAGREEMENT_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    RERUNS_FIELD_NUMBER: _ClassVar[int]
    UNSEEN_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LIGHT_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_FIELD_NUMBER: _ClassVar[int]
    frames: _containers.RepeatedCompositeFieldContainer[Frame]
    stacks: _containers.RepeatedCompositeFieldContainer[Stack]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    executions: _containers.RepeatedCompositeFieldContainer[Execution]
    tensors: _containers.RepeatedCompositeFieldContainer[Tensor]
    own_executions: int
    own_tensors: int
    graph_node_ids: _containers.RepeatedScalarFieldContainer[int]
    feeds: _containers.RepeatedCompositeFieldContainer[Named]
    weights: _containers.RepeatedCompositeFieldContainer[Named]
    result_ids: _containers.RepeatedScalarFieldContainer[int]
    fetches_json: str
    is_callable_runner: bool
    watched: bool
    strict: bool
    disagreement: str
    notices: _containers.RepeatedScalarFieldContainer[str]
    sources: _containers.RepeatedCompositeFieldContainer[Source]
    profile: Profile
    values: _containers.RepeatedCompositeFieldContainer[StoredValue]
    reruns: _containers.RepeatedCompositeFieldContainer[Rerun]
    unseen: _containers.RepeatedCompositeFieldContainer[Unseen]
    variables: _containers.RepeatedCompositeFieldContainer[Named]
    light: bool
    replayed: bool
    def __init__(self, frames: _Optional[_Iterable[_Union[Frame, _Mapping]]] = ..., stacks: _Optional[_Iterable[_Union[Stack, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., executions: _Optional[_Iterable[_Union[Execution, _Mapping]]] = ..., tensors: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., own_executions: _Optional[int] = ..., own_tensors: _Optional[int] = ..., graph_node_ids: _Optional[_Iterable[int]] = ..., feeds: _Optional[_Iterable[_Union[Named, _Mapping]]] = ..., weights: _Optional[_Iterable[_Union[Named, _Mapping]]] = ..., result_ids: _Optional[_Iterable[int]] = ..., fetches_json: _Optional[str] = ..., is_callable_runner: _Optional[bool] = ..., watched: _Optional[bool] = ..., strict: _Optional[bool] = ..., disagreement: _Optional[str] = ..., notices: _Optional[_Iterable[str]] = ..., sources: _Optional[_Iterable[_Union[Source, _Mapping]]] = ..., profile: _Optional[_Union[Profile, _Mapping]] = ..., values: _Optional[_Iterable[_Union[StoredValue, _Mapping]]] = ..., reruns: _Optional[_Iterable[_Union[Rerun, _Mapping]]] = ..., unseen: _Optional[_Iterable[_Union[Unseen, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[Named, _Mapping]]] = ..., light: _Optional[bool] = ..., replayed: _Optional[bool] = ...) -> None: ...

class Named(_message.Message):
    __slots__ = ("name", "tensor_id")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensor_id: int
    def __init__(self, name: _Optional[str] = ..., tensor_id: _Optional[int] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("path", "file")
    PATH_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    path: str
    file: str
    def __init__(self, path: _Optional[str] = ..., file: _Optional[str] = ...) -> None: ...

class Frame(_message.Message):
    __slots__ = ("file", "line", "function", "first_line", "code")
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    FIRST_LINE_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    file: str
    line: int
    function: str
    first_line: int
    code: str
    def __init__(self, file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., first_line: _Optional[int] = ..., code: _Optional[str] = ...) -> None: ...

class Stack(_message.Message):
    __slots__ = ("frame_ids", "scopes")
    FRAME_IDS_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    frame_ids: _containers.RepeatedScalarFieldContainer[int]
    scopes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, frame_ids: _Optional[_Iterable[int]] = ..., scopes: _Optional[_Iterable[str]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "op", "meaning", "inputs", "outputs", "attributes_json", "has_axes", "axes", "phase", "stack_id", "forward_id", "scope_stack_id", "left_transposed", "right_transposed")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    MEANING_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_JSON_FIELD_NUMBER: _ClassVar[int]
    HAS_AXES_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    STACK_ID_FIELD_NUMBER: _ClassVar[int]
    FORWARD_ID_FIELD_NUMBER: _ClassVar[int]
    SCOPE_STACK_ID_FIELD_NUMBER: _ClassVar[int]
    LEFT_TRANSPOSED_FIELD_NUMBER: _ClassVar[int]
    RIGHT_TRANSPOSED_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    meaning: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    outputs: _containers.RepeatedScalarFieldContainer[str]
    attributes_json: str
    has_axes: bool
    axes: _containers.RepeatedScalarFieldContainer[int]
    phase: str
    stack_id: int
    forward_id: int
    scope_stack_id: int
    left_transposed: bool
    right_transposed: bool
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., meaning: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., outputs: _Optional[_Iterable[str]] = ..., attributes_json: _Optional[str] = ..., has_axes: _Optional[bool] = ..., axes: _Optional[_Iterable[int]] = ..., phase: _Optional[str] = ..., stack_id: _Optional[int] = ..., forward_id: _Optional[int] = ..., scope_stack_id: _Optional[int] = ..., left_transposed: _Optional[bool] = ..., right_transposed: _Optional[bool] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ("node_id", "input_ids", "output_ids", "iteration", "position", "run_number", "error", "flops", "rank", "step")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    INPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_IDS_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RUN_NUMBER_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    node_id: int
    input_ids: _containers.RepeatedScalarFieldContainer[int]
    output_ids: _containers.RepeatedScalarFieldContainer[int]
    iteration: _containers.RepeatedScalarFieldContainer[int]
    position: int
    run_number: int
    error: str
    flops: float
    rank: int
    step: int
    def __init__(self, node_id: _Optional[int] = ..., input_ids: _Optional[_Iterable[int]] = ..., output_ids: _Optional[_Iterable[int]] = ..., iteration: _Optional[_Iterable[int]] = ..., position: _Optional[int] = ..., run_number: _Optional[int] = ..., error: _Optional[str] = ..., flops: _Optional[float] = ..., rank: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ("name", "dtype", "shape", "role", "producer_id", "slot", "iteration", "version", "marks", "aliases", "gradient_of_id", "finite", "statistics", "made_in", "unlisted")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_ID_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MARKS_FIELD_NUMBER: _ClassVar[int]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_OF_ID_FIELD_NUMBER: _ClassVar[int]
    FINITE_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    MADE_IN_FIELD_NUMBER: _ClassVar[int]
    UNLISTED_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    role: str
    producer_id: int
    slot: int
    iteration: _containers.RepeatedScalarFieldContainer[int]
    version: int
    marks: _containers.RepeatedScalarFieldContainer[str]
    aliases: _containers.RepeatedCompositeFieldContainer[Alias]
    gradient_of_id: int
    finite: bool
    statistics: Statistics
    made_in: Elsewhere
    unlisted: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., role: _Optional[str] = ..., producer_id: _Optional[int] = ..., slot: _Optional[int] = ..., iteration: _Optional[_Iterable[int]] = ..., version: _Optional[int] = ..., marks: _Optional[_Iterable[str]] = ..., aliases: _Optional[_Iterable[_Union[Alias, _Mapping]]] = ..., gradient_of_id: _Optional[int] = ..., finite: _Optional[bool] = ..., statistics: _Optional[_Union[Statistics, _Mapping]] = ..., made_in: _Optional[_Union[Elsewhere, _Mapping]] = ..., unlisted: _Optional[bool] = ...) -> None: ...

class Elsewhere(_message.Message):
    __slots__ = ("run_number", "position")
    RUN_NUMBER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    run_number: int
    position: int
    def __init__(self, run_number: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class Alias(_message.Message):
    __slots__ = ("tensor_id", "take", "put", "exact")
    TENSOR_ID_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    tensor_id: int
    take: _containers.RepeatedCompositeFieldContainer[Index]
    put: _containers.RepeatedCompositeFieldContainer[Index]
    exact: bool
    def __init__(self, tensor_id: _Optional[int] = ..., take: _Optional[_Iterable[_Union[Index, _Mapping]]] = ..., put: _Optional[_Iterable[_Union[Index, _Mapping]]] = ..., exact: _Optional[bool] = ...) -> None: ...

class Index(_message.Message):
    __slots__ = ("at",)
    AT_FIELD_NUMBER: _ClassVar[int]
    at: int
    def __init__(self, at: _Optional[int] = ...) -> None: ...

class Statistics(_message.Message):
    __slots__ = ("size", "nan", "posinf", "neginf", "min", "max", "mean", "std", "first_nonfinite", "sample", "sample_dtype", "integer_min", "integer_max")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    NAN_FIELD_NUMBER: _ClassVar[int]
    POSINF_FIELD_NUMBER: _ClassVar[int]
    NEGINF_FIELD_NUMBER: _ClassVar[int]
    MIN_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STD_FIELD_NUMBER: _ClassVar[int]
    FIRST_NONFINITE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    INTEGER_MIN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_MAX_FIELD_NUMBER: _ClassVar[int]
    size: int
    nan: int
    posinf: int
    neginf: int
    min: float
    max: float
    mean: float
    std: float
    first_nonfinite: int
    sample: bytes
    sample_dtype: str
    integer_min: str
    integer_max: str
    def __init__(self, size: _Optional[int] = ..., nan: _Optional[int] = ..., posinf: _Optional[int] = ..., neginf: _Optional[int] = ..., min: _Optional[float] = ..., max: _Optional[float] = ..., mean: _Optional[float] = ..., std: _Optional[float] = ..., first_nonfinite: _Optional[int] = ..., sample: _Optional[bytes] = ..., sample_dtype: _Optional[str] = ..., integer_min: _Optional[str] = ..., integer_max: _Optional[str] = ...) -> None: ...

class StoredValue(_message.Message):
    __slots__ = ("tensor_id", "file", "value")
    TENSOR_ID_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    tensor_id: int
    file: str
    value: Value
    def __init__(self, tensor_id: _Optional[int] = ..., file: _Optional[str] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("array", "text", "sequence", "mapping")
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    array: Array
    text: Text
    sequence: Values
    mapping: Values
    def __init__(self, array: _Optional[_Union[Array, _Mapping]] = ..., text: _Optional[_Union[Text, _Mapping]] = ..., sequence: _Optional[_Union[Values, _Mapping]] = ..., mapping: _Optional[_Union[Values, _Mapping]] = ...) -> None: ...

class Values(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Array(_message.Message):
    __slots__ = ("member", "offset", "length", "crc32", "dtype", "shape")
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    member: str
    offset: int
    length: int
    crc32: int
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, member: _Optional[str] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ..., crc32: _Optional[int] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("data", "ends", "binary")
    DATA_FIELD_NUMBER: _ClassVar[int]
    ENDS_FIELD_NUMBER: _ClassVar[int]
    BINARY_FIELD_NUMBER: _ClassVar[int]
    data: Array
    ends: Array
    binary: bool
    def __init__(self, data: _Optional[_Union[Array, _Mapping]] = ..., ends: _Optional[_Union[Array, _Mapping]] = ..., binary: _Optional[bool] = ...) -> None: ...

class Rerun(_message.Message):
    __slots__ = ("execution_id", "inputs_sha256", "file", "outputs")
    EXECUTION_ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_SHA256_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    execution_id: int
    inputs_sha256: bytes
    file: str
    outputs: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, execution_id: _Optional[int] = ..., inputs_sha256: _Optional[bytes] = ..., file: _Optional[str] = ..., outputs: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Profile(_message.Message):
    __slots__ = ("wall_us", "method", "warm_up", "timings")
    WALL_US_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    WARM_UP_FIELD_NUMBER: _ClassVar[int]
    TIMINGS_FIELD_NUMBER: _ClassVar[int]
    wall_us: float
    method: str
    warm_up: bool
    timings: _containers.RepeatedCompositeFieldContainer[Timing]
    def __init__(self, wall_us: _Optional[float] = ..., method: _Optional[str] = ..., warm_up: _Optional[bool] = ..., timings: _Optional[_Iterable[_Union[Timing, _Mapping]]] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("kernel", "op", "nodes", "start_us", "duration_us", "thread", "dtype")
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    START_US_FIELD_NUMBER: _ClassVar[int]
    DURATION_US_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    kernel: str
    op: str
    nodes: _containers.RepeatedScalarFieldContainer[str]
    start_us: float
    duration_us: float
    thread: int
    dtype: str
    def __init__(self, kernel: _Optional[str] = ..., op: _Optional[str] = ..., nodes: _Optional[_Iterable[str]] = ..., start_us: _Optional[float] = ..., duration_us: _Optional[float] = ..., thread: _Optional[int] = ..., dtype: _Optional[str] = ...) -> None: ...
