"""The protobuf messages of the Open Inference Protocol and of a model configuration.

A message is a list of `name:type`. Fields count up from 1, and `name=N` restarts the count. A type may be
`[repeated]` or a `{key,value}` map. A leading `|` puts the field in the message's one oneof.
"""

from tensorbind.serving.protocol.tensors import DATATYPES

_PARAMETERS = "parameters:{string,InferParameter}"
_MODEL = "name:string version:string"
_CONTROL = "repository_name:string model_name:string parameters:{string,RepositoryParameter}"
_COMPUTE = "compute_input:Duration compute_infer:Duration compute_output:Duration"

# Each unary method, with its request and its response.
METHODS = {
    "ServerLive": ("", "live:bool"),
    "ServerReady": ("", "ready:bool"),
    "ModelReady": (_MODEL, "ready:bool"),
    "ServerMetadata": ("", "name:string version:string extensions:[string]"),
    "ModelMetadata": (
        _MODEL,
        "name:string versions:[string] platform:string inputs:[TensorMetadata] outputs:[TensorMetadata]",
    ),
    "ModelInfer": (
        f"model_name:string model_version:string id:string {_PARAMETERS} inputs:[InferTensor] "
        "outputs:[RequestedOutput] raw_input_contents:[bytes]",
        f"model_name:string model_version:string id:string {_PARAMETERS} outputs:[InferTensor] "
        "raw_output_contents:[bytes]",
    ),
    "ModelConfig": (_MODEL, "config:ModelConfig"),
    "ModelStatistics": (_MODEL, "model_stats:[ModelStatistics]"),
    "RepositoryIndex": ("repository_name:string ready:bool", "models:[ModelIndex]"),
    "RepositoryModelLoad": (_CONTROL, ""),
    "RepositoryModelUnload": (_CONTROL, ""),
    "SystemSharedMemoryStatus": ("name:string", "regions:{string,SystemRegion}"),
    "SystemSharedMemoryRegister": ("name:string key:string offset:uint64 byte_size:uint64", ""),
    "SystemSharedMemoryUnregister": ("name:string", ""),
    "CudaSharedMemoryStatus": ("name:string", "regions:{string,CudaRegion}"),
    "CudaSharedMemoryRegister": ("name:string raw_handle:bytes device_id:int64 byte_size:uint64", ""),
    "CudaSharedMemoryUnregister": ("name:string", ""),
}

SERVICE_MESSAGES = {
    **{f"{method}Request": request for method, (request, _) in METHODS.items()},
    **{f"{method}Response": response for method, (_, response) in METHODS.items()},
    "ModelStreamInferResponse": "error_message:string infer_response:ModelInferResponse",
    "TensorMetadata": "name:string datatype:string shape:[int64]",
    "InferParameter": "|bool_param:bool |int64_param:int64 |string_param:string |double_param:double "
    "|uint64_param:uint64",
    "InferTensor": f"name:string datatype:string shape:[int64] {_PARAMETERS} contents:TensorContents",
    "RequestedOutput": f"name:string {_PARAMETERS}",
    "TensorContents": "bool_contents:[bool] int_contents:[int32] int64_contents:[int64] "
    "uint_contents:[uint32] "
    "uint64_contents:[uint64] fp32_contents:[float] fp64_contents:[double] bytes_contents:[bytes]",
    "Duration": "count:uint64 ns:uint64",
    "InferStatistics": f"success:Duration fail:Duration queue:Duration {_COMPUTE} cache_hit:Duration "
    "cache_miss:Duration",
    "BatchStatistics": f"batch_size:uint64 {_COMPUTE}",
    "ModelStatistics": f"{_MODEL} last_inference:uint64 inference_count:uint64 execution_count:uint64 "
    "inference_stats:InferStatistics batch_stats:[BatchStatistics]",
    "RepositoryParameter": "|bool_param:bool |int64_param:int64 |string_param:string |bytes_param:bytes",
    "ModelIndex": f"{_MODEL} state:string reason:string",
    "SystemRegion": "name:string key:string offset:uint64 byte_size:uint64",
    "CudaRegion": "name:string device_id:uint64 byte_size:uint64",
}

# Settings that have no effect here are listed too, so that a misspelt one is an error and a real one is not.
CONFIG_MESSAGES = {
    "ModelConfig": "name:string platform:string version_policy:VersionPolicy max_batch_size:int32 "
    "input:[Input] output:[Output] instance_group:[InstanceGroup] default_model_filename:string "
    "cc_model_filenames:{string,string} metric_tags:{string,string} |dynamic_batching:DynamicBatching "
    "optimization:Optimization |sequence_batching:SequenceBatching parameters:{string,Parameter} "
    "|ensemble_scheduling:Ensemble model_warmup:[Warmup] backend:string model_operations:Operations "
    "model_transaction_policy:TransactionPolicy batch_input:[BatchInput] batch_output:[BatchOutput] "
    "model_repository_agents=23:Agents response_cache:Switch runtime:string model_metrics:Metrics",
    "Metrics": "metric_control:[MetricControl]",
    "MetricControl": "metric_identifier:MetricIdentifier |histogram_options:HistogramOptions",
    "MetricIdentifier": "family:string",
    "HistogramOptions": "buckets:[double]",
    "VersionPolicy": "|latest:LatestVersions |all:AllVersions |specific:SpecificVersions",
    "LatestVersions": "num_versions:uint32",
    "AllVersions": "",
    "SpecificVersions": "versions:[int64]",
    "Input": "name:string data_type:DataType format:Format dims:[int64] reshape:Reshape is_shape_tensor:bool "
    "allow_ragged_batch:bool optional:bool is_non_linear_format_io:bool",
    "Output": "name:string data_type:DataType dims:[int64] label_filename:string reshape:Reshape "
    "is_shape_tensor:bool is_non_linear_format_io:bool",
    "Reshape": "shape:[int64]",
    "InstanceGroup": "name:string count:int32 gpus:[int32] kind:InstanceKind profile:[string] "
    "rate_limiter:RateLimiter passive:bool secondary_devices:[SecondaryDevice] host_policy:string",
    "SecondaryDevice": "kind:SecondaryDeviceKind device_id:int64",
    "RateLimiter": "resources:[Resource] priority:uint32",
    "Resource": "name:string global:bool count:uint32",
    "DynamicBatching": "preferred_batch_size:[int32] max_queue_delay_microseconds:uint64 "
    "preserve_ordering:bool "
    "priority_levels:uint64 default_priority_level:uint64 default_queue_policy:QueuePolicy "
    "priority_queue_policy:{uint64,QueuePolicy}",
    "QueuePolicy": "timeout_action:TimeoutAction default_timeout_microseconds:uint64 "
    "allow_timeout_override:bool max_queue_size:uint32",
    "SequenceBatching": "max_sequence_idle_microseconds:uint64 control_input:[ControlInput] "
    "|direct:DirectStrategy |oldest:OldestStrategy state:[State] iterative_sequence:bool",
    "ControlInput": "name:string control:[Control]",
    "Control": "kind:ControlKind int32_false_true:[int32] fp32_false_true:[float] data_type:DataType "
    "bool_false_true:[bool]",
    "DirectStrategy": "max_queue_delay_microseconds:uint64 minimum_slot_utilization:float",
    "OldestStrategy": "max_candidate_sequences:int32 preferred_batch_size:[int32] "
    "max_queue_delay_microseconds:uint64 preserve_ordering:bool",
    "State": "input_name:string output_name:string data_type:DataType dims:[int64] "
    "initial_state:[InitialState] "
    "use_same_buffer_for_input_output:bool use_growable_memory:bool",
    "InitialState": "data_type:DataType dims:[int64] |zero_data:bool |data_file:string name:string",
    "Optimization": "graph:GraphLevel priority:ModelPriority cuda:CudaOptimization "
    "execution_accelerators:Accelerators input_pinned_memory:Switch output_pinned_memory:Switch "
    "gather_kernel_buffer_threshold:uint32 eager_batching:bool",
    "GraphLevel": "level:int32",
    "CudaOptimization": "graphs:bool busy_wait_events:bool graph_spec:[GraphSpec] output_copy_stream:bool",
    "GraphSpec": "batch_size:int32 input:{string,GraphShape} graph_lower_bound:GraphBound",
    "GraphBound": "batch_size:int32 input:{string,GraphShape}",
    "GraphShape": "dim:[int64]",
    "Accelerators": "gpu_execution_accelerator:[Plugin] cpu_execution_accelerator:[Plugin]",
    "Plugin": "name:string parameters:{string,string}",
    "Switch": "enable:bool",
    "Parameter": "string_value:string",
    "Ensemble": "step:[EnsembleStep] max_inflight_requests:uint32",
    "EnsembleStep": "model_name:string model_version:int64 input_map:{string,string} "
    "output_map:{string,string} model_namespace:string",
    "Warmup": "name:string batch_size:uint32 inputs:{string,WarmupInput} count:uint32",
    "WarmupInput": "data_type:DataType dims:[int64] |zero_data:bool |random_data:bool "
    "|input_data_file:string",
    "Operations": "op_library_filename:[string]",
    "TransactionPolicy": "decoupled:bool",
    "BatchInput": "kind:BatchInputKind target_name:[string] data_type:DataType source_input:[string]",
    "BatchOutput": "target_name:[string] kind:BatchOutputKind source_input:[string]",
    "Agents": "agents:[Plugin]",
}

# Values count up from 0.
ENUMS = {
    "DataType": " ".join(f"TYPE_{name.replace('BYTES', 'STRING')}" for name in ("INVALID", *DATATYPES)),
    "Format": "FORMAT_NONE FORMAT_NHWC FORMAT_NCHW",
    "InstanceKind": "KIND_AUTO KIND_GPU KIND_CPU KIND_MODEL",
    "SecondaryDeviceKind": "KIND_NVDLA",
    "TimeoutAction": "REJECT DELAY",
    "ControlKind": "CONTROL_SEQUENCE_START CONTROL_SEQUENCE_READY CONTROL_SEQUENCE_END "
    "CONTROL_SEQUENCE_CORRID",
    "ModelPriority": "PRIORITY_DEFAULT PRIORITY_MAX PRIORITY_MIN",
    "BatchInputKind": "BATCH_ELEMENT_COUNT BATCH_ACCUMULATED_ELEMENT_COUNT "
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO BATCH_MAX_ELEMENT_COUNT_AS_SHAPE BATCH_ITEM_SHAPE "
    "BATCH_ITEM_SHAPE_FLATTEN",
    "BatchOutputKind": "BATCH_SCATTER_WITH_INPUT_SHAPE",
}
