from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProfileCost(_message.Message):
    __slots__ = ("micros", "count", "output_bytes", "parameters", "float_ops", "nodes_of_unknown_float_ops")
    MICROS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    FLOAT_OPS_FIELD_NUMBER: _ClassVar[int]
    NODES_OF_UNKNOWN_FLOAT_OPS_FIELD_NUMBER: _ClassVar[int]
    micros: float
    count: float
    output_bytes: int
    parameters: int
    float_ops: int
    nodes_of_unknown_float_ops: int
    def __init__(self, micros: _Optional[float] = ..., count: _Optional[float] = ..., output_bytes: _Optional[int] = ..., parameters: _Optional[int] = ..., float_ops: _Optional[int] = ..., nodes_of_unknown_float_ops: _Optional[int] = ...) -> None: ...

class GraphNodeProto(_message.Message):
    __slots__ = ("name", "op", "own", "total", "children")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    OWN_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    name: str
    op: str
    own: ProfileCost
    total: ProfileCost
    children: _containers.RepeatedCompositeFieldContainer[GraphNodeProto]
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., own: _Optional[_Union[ProfileCost, _Mapping]] = ..., total: _Optional[_Union[ProfileCost, _Mapping]] = ..., children: _Optional[_Iterable[_Union[GraphNodeProto, _Mapping]]] = ...) -> None: ...

class MultiGraphNodeProto(_message.Message):
    __slots__ = ("name", "graph_nodes", "own", "total", "children", "file", "line", "function", "function_first_line")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GRAPH_NODES_FIELD_NUMBER: _ClassVar[int]
    OWN_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    CHILDREN_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    LINE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIRST_LINE_FIELD_NUMBER: _ClassVar[int]
    name: str
    graph_nodes: _containers.RepeatedCompositeFieldContainer[GraphNodeProto]
    own: ProfileCost
    total: ProfileCost
    children: _containers.RepeatedCompositeFieldContainer[MultiGraphNodeProto]
    file: str
    line: int
    function: str
    function_first_line: int
    def __init__(self, name: _Optional[str] = ..., graph_nodes: _Optional[_Iterable[_Union[GraphNodeProto, _Mapping]]] = ..., own: _Optional[_Union[ProfileCost, _Mapping]] = ..., total: _Optional[_Union[ProfileCost, _Mapping]] = ..., children: _Optional[_Iterable[_Union[MultiGraphNodeProto, _Mapping]]] = ..., file: _Optional[str] = ..., line: _Optional[int] = ..., function: _Optional[str] = ..., function_first_line: _Optional[int] = ...) -> None: ...
