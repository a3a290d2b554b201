"""The hardware that a server would start on."""

from expertd.config.commands import ServeConfig
from expertd.hardware.cpu_affinity import numa_domains
from expertd.hardware.devices import arrange_here, free_memory
from expertd.hardware.gpus import imagined_gpus
from expertd.hardware.host import cpu_topology
from expertd.hardware.topology import HostState


def survey(config: ServeConfig) -> HostState:
    """Sizes that a dry run imagines replace this host's."""
    imagined = None if config.imagine_gpus is None else imagined_gpus(config.imagine_gpus)
    nodes = len(numa_domains(cpu_topology(), config.threads))
    asked = config.devices or []
    layout = arrange_here(asked, config.workers, config.kernels, imagined, config.routers, nodes)
    if imagined is None:
        free = free_memory(layout.devices)
    else:
        free = {gpu.device: gpu.memory for gpu in imagined} | free_memory(["cpu"])
    return HostState(layout, free if config.imagine_ram is None else free | {"cpu": config.imagine_ram})
