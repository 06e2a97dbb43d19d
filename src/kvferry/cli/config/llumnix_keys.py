"""Each key of Llumnix's config files, and what becomes of it here."""

from collections.abc import Mapping
from dataclasses import dataclass, field

SECTIONS = ("server", "manager", "instance")
"""Llumnix has moved keys between them, so any key may stand in any."""

POLICIES = {
    "load": "freeness",
    "balanced": "least-requests",
    "queue": "shortest-queue",
    "rr": "round-robin",
    "cacheaware": "cache-aware",
}


@dataclass(frozen=True)
class Same:
    """The key's value goes to one of our settings."""

    setting: str
    spellings: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Combined:
    """The key decides a setting together with other keys, in `Translation`."""

    setting: str
    how: str


@dataclass(frozen=True)
class Unused:
    why: str


@dataclass(frozen=True)
class Unsupported:
    """The key is refused, because ignoring it would be less safe or change the output."""

    why: str
    default: str = ""
    """Llumnix's default, which turns the feature off and so is accepted."""


Rule = Same | Combined | Unused | Unsupported

_METRICS = {"usage_ratio": "kv_blocks_ratio"}
_NO_CORS = "Name the web pages that may call the API with --allowed-origins."

TABLE: dict[str, Rule] = {
    "host": Same("host"),
    "port": Same("port"),
    "api_key": Same("api_key"),
    "ssl_certfile": Same("ssl_certfile"),
    "ssl_keyfile": Same("ssl_keyfile"),
    "ssl_cert_reqs": Same("ssl_cert_reqs"),
    "ssl_ca_certs": Same("ssl_ca_certs"),
    "server_log_level log_level": Same("log_level"),
    "chat_template": Same("chat_template"),
    "tool_call_parser": Same("tool_call_parser"),
    "request_output_queue_type": Same("output_queue"),
    "topk_random_dispatch power_of_k_choice": Same("topk_random_dispatch"),
    "dispatch_load_metric": Same("dispatch_load_metric", _METRICS),
    "migration_load_metric": Same("migration_load_metric", _METRICS),
    "migrate_out_threshold": Same("migrate_out_threshold"),
    "enable_defrag": Same("enable_defrag"),
    "pair_migration_policy": Same("pair_migration_policy"),
    "request_migration_policy": Same("request_migration_policy"),
    "max_migration_concurrency": Same("max_migration_concurrency"),
    "migration_backend": Same("migration_backend"),
    "kvtransfer_migration_backend_transfer_type migration_backend_transfer_type": Same(
        "kvtransfer_protocol", {"ipc": "tcp"}
    ),
    "pd_ratio": Same("pd_ratio"),
    "initial_instances": Same("instances"),
    "dispatch_policy": Combined(
        "policy", ", ".join(f"`{theirs}` is `{ours}`" for theirs, ours in POLICIES.items()) + "."
    ),
    "enable_routine_migration enable_migration": Combined("policy", "With `load`, `llumnix`."),
    "enable_pd_disagg": Combined("disaggregate", "`static`."),
    "enable_engine_pd_disagg": Combined(
        "disaggregate", "`static`, with kvferry's own KV transfer."
    ),
    "enable_vllm_v1_engine_pd_disagg": Combined("disaggregate", "The same."),
    "enable_bladellm_engine_pd_disagg": Combined("disaggregate", "The same."),
    "enable_bladellm_engine_semi_pd_disagg": Combined("disaggregate", "The same."),
    "enable_adaptive_pd": Combined("disaggregate", "With one of those, `adaptive`."),
    "enable_scaling": Combined("max_instances", "Autoscaling, between the next two."),
    "min_units min_instances": Combined("min_instances", "Times `--unit-size`. -1 is no bound."),
    "max_units max_instances": Combined("max_instances", "The same."),
    "launch_ray_cluster": Combined("runtime", "`ray`, on a Ray that kvferry starts."),
    "simulator_mode": Combined("engine", "`sim`."),
    "enable_ssl_refresh": Unsupported("Certificates are read at start. Restart to renew.", "false"),
    "allowed_origins allowed_methods allowed_headers": Unsupported(_NO_CORS, "*"),
    "allowed_credentials": Unsupported(_NO_CORS, "false"),
    "middleware": Unsupported("The gateway runs no middleware. Put it in a proxy."),
    "lora_modules": Unsupported("Give them to `--lora-modules` instead, each as NAME=PATH."),
    "prompt_adapters": Unsupported("Only LoRA adapters are served."),
    "tool_parser_plugin": Unsupported("Only the parsers of `--tool-call-parser` exist."),
    "response_role": Unsupported("The role is always assistant.", "assistant"),
    "config_file": Unused("Only the file given by `--config` is read."),
    "ray_cluster_port": Unused("To join a Ray, give `--runtime ray --ray-address HOST:PORT`."),
    "request_output_queue_port grpc_migration_backend_server_port "
    "grpc_migration_backend_server_address kvtransfer_migration_backend_naming_url": Unused(
        "Processes take free ports, and learn each other's from the server."
    ),
    "enable_port_increment enable_port_offset_store client_index": Unused(
        "All `--gateways` share one port."
    ),
    "polling_interval pair_migration_frequency": Unused(
        "Instances report their load as it changes, and are paired every 50 ms."
    ),
    "dispatch_prefill_load_metric dispatch_decode_load_metric "
    "dispatch_prefill_as_decode_load_metric dispatch_decode_as_prefill_load_metric": Unused(
        "Both P/D roles use `--dispatch-load-metric`."
    ),
    "cache_meta_client_config_path": Unused("Instances tell the scheduler what they cache."),
    "enable_pre_stop_migration": Unused("A drain always migrates."),
    "migration_max_stages migration_last_stage_max_blocks": Unused(
        "A copy takes 3 rounds at most, and ends when 2 blocks are left."
    ),
    "migration_buffer_blocks migration_num_layers": Unused(
        "`--migration-batch-mb` sizes a copy's batches."
    ),
    "migration_backend_init_timeout": Unused("`--transfer-timeout-s` limits connecting."),
    "instance_type enable_pdd_node_affinity_scheduling engine_disagg_inst_id_env_var": Unused(
        "The server gives each unit its P/D role, by `--pd-ratio`."
    ),
    "scaling_policy scaling_load_metric scaling_interval scale_up_threshold "
    "scale_down_threshold": Unused("Autoscaling uses `--target-load` and `--scale-in-delay-s`."),
    "profiling_result_file_path": Unused("The `sim` engine takes its speed from `--profile`."),
    "load_registered_service load_registered_service_path": Unused(
        "The engine's settings come from flags."
    ),
    "log_filename log_instance_info log_request_timestamps log_config_file max_log_len "
    "uvicorn_log_level disable_unicorn_access_log disable_log_requests_server "
    "disable_log_requests_manager disable_log_to_driver enable_server_load_tracking": Unused(
        "See `--log-dir`, `--records` and `/metrics`. None holds a request's text."
    ),
    "disable_keep_serve_process_alive disable_fronted_multiprocessing "
    "request_output_forwarding_mode": Unused("It concerns Llumnix's own processes."),
    "root_path disable_fastapi_docs enable_request_id_headers enable_auto_tool_choice "
    "enable_prompt_tokens_details enable_force_include_usage return_tokens_as_token_ids "
    "chat_template_content_format expand_tools_even_if_tool_choice_none": Unused(
        "It concerns vLLM's HTTP server, which clients don't reach."
    ),
}
"""Keys that share a row and a setting are names for one thing, the newest first."""

RULES = {key: rule for keys, rule in TABLE.items() for key in keys.split()}
