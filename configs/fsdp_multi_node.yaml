# FSDP across nodes. On each, pass --machine_rank and --main_process_ip. num_processes counts the GPUs of all nodes.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 8
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: true
  fsdp_activation_checkpointing: false
  fsdp_offload_params: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
