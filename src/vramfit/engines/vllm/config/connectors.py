"""KV connectors, and the modes that they turn off."""

from collections.abc import Iterator

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.flags.environment import ALLOCATOR
from vramfit.engines.vllm.flags.options import ConnectorOptions, Transfer
from vramfit.engines.vllm.flags.record import Launch
from vramfit.engines.vllm.tables import table
from vramfit.hardware.gpu import Gpu

_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_LMCACHE_SERVER = "LMCacheMPConnector"
# These move blocks straight out of the cache, or through a buffer that the range covers.
_MODELLED = (
    *_NIXL, _LMCACHE_SERVER, "LMCacheConnectorV1", "MooncakeConnector", "MooncakePullConnector",
    "MooncakeStoreConnector", "MultiConnector", "OffloadingConnector", "SimpleCPUOffloadConnector",
    "DecodeBenchConnector", "PrefillBenchConnector", "ExampleConnector", "HF3FSKVConnector",
)  # fmt: skip


def _options(transfer: Transfer) -> ConnectorOptions:
    return transfer.kv_connector_extra_config or ConnectorOptions()


def _with_children(transfer: Transfer) -> Iterator[Transfer]:
    yield transfer
    if transfer.kv_connector == "MultiConnector":
        for child in _options(transfer).connectors:
            yield from _with_children(child)


def connectors_of(launch: Launch) -> list[Transfer]:
    """Mirrors config.vllm:_post_init_kv_transfer_config."""
    if launch.kv_offloading_size is not None:
        name = "OffloadingConnector"
        if launch.kv_offloading_backend == "lmcache":
            name = _LMCACHE_SERVER
        elif launch.env.use_simple_kv_offload:
            name = "SimpleCPUOffloadConnector"
        return [Transfer(name, "kv_both")]
    if launch.kv_transfer_config and launch.kv_transfer_config.kv_connector:
        return list(_with_children(launch.kv_transfer_config))
    return []


def _has(transfer: Transfer, trait: str, launch: Launch) -> bool:
    row = table("connectors").get(transfer.kv_connector or "", {})
    return launch.release.is_in(row.get(trait, ""))


def unmodelled_connectors(launch: Launch) -> Iterator[str]:
    for one in connectors_of(launch):
        if one.kv_connector_module_path or one.kv_connector not in _MODELLED:
            yield f"the KV connector {one.kv_connector}"


def check_connectors(launch: Launch) -> None:
    """Mirrors config.vllm:_verify_kv_transfer_compat, and the connectors' factory."""
    release, connectors = launch.release, connectors_of(launch)
    for one in connectors:
        if not one.kv_role:
            raise Refusal(Topic.OTHER, f"The KV connector {one.kv_connector} needs a kv_role.")
        if not one.kv_connector_module_path and not _has(one, "registered", launch):
            message = f"vLLM {launch.version} has no KV connector {one.kv_connector}."
            raise Refusal(Topic.OTHER, message)
        # The class of these two may be a library's.
        is_built_in = not one.kv_connector_module_path and one.kv_connector != _LMCACHE_SERVER
        is_forced = launch.disable_hybrid_kv_cache_manager is False
        if is_forced and is_built_in and not _has(one, "hybrid", launch):
            message = f"{one.kv_connector} does not work with the hybrid KV cache manager."
            raise Refusal(Topic.OTHER, message)
    uses_cumem = launch.enable_cumem_allocator or launch.enable_sleep_mode
    is_remapped = launch.env.expandable_segments and not (
        uses_cumem and release.sleep_mode_uses_cumem
    )
    if connectors and is_remapped and release.connector_refuses_segments:
        message = f"A KV connector does not run with expandable_segments:True in {ALLOCATOR}."
        raise Refusal(Topic.ALLOCATOR, message)


def turns_hybrid_manager_off(launch: Launch) -> bool:
    connectors = connectors_of(launch)
    if connectors and launch.release.connector_disables_hybrid:
        return True
    return not all(_has(one, "hybrid", launch) for one in connectors)


def needs_plain_memory(launch: Launch) -> bool:
    """Legacy CUDA IPC and a connector's own pool cannot use driver-mapped memory."""
    for one in connectors_of(launch):
        if _options(one).custom_mem_pool:
            return True
        if one.kv_connector == _LMCACHE_SERVER and not _options(one).use_vmm_api:
            return True
    return False


def lacks_fabric(launch: Launch, gpu: Gpu) -> bool:
    """NIXL exports the extensible cache through an IMEX channel, which only racks usually have."""
    connectors = connectors_of(launch)
    exports = any(one.kv_connector in _NIXL and one.kv_buffer_device != "cpu" for one in connectors)
    return exports and not gpu.is_rack_scale
