"""The commands that run a server, or one of its processes."""

import socket

from expertd.cli.token_file import with_token
from expertd.config.commands import ApiConfig, ProbeConfig, RouterConfig, ServeConfig, WorkerConfig
from expertd.config.groups import AuthConfig, PortsConfig
from expertd.config.option import derive
from expertd.runtime import ports
from expertd.runtime.addresses import Address, bind


def serve(config: ServeConfig) -> None:
    """Serve a model: start a front end, a router and workers on this host."""
    if config.dry_run:
        from expertd.supervisor.dry_run import print_plan

        print_plan(config)
    else:
        from expertd.supervisor.main import main

        main(with_token(config))


def router(config: RouterConfig) -> None:
    """Run a router alone. It starts to serve once --workers workers have joined."""
    from expertd.router.main import main
    from expertd.worker.worker import Worker

    _restrict_ports(config)
    main(with_token(config), Worker.start)


def worker(config: WorkerConfig) -> None:
    """Run a worker alone. It learns the model from the router."""
    from expertd.worker.main import main

    _restrict_ports(config)
    main(with_token(config))


def api(config: ApiConfig) -> None:
    """Run a front end alone. It needs no copy of the model."""
    address = Address(config.host, config.port)
    listener = bind(address, listen=True) if config.fd is None else socket.socket(fileno=config.fd)
    from expertd.api.main import main

    main(listener, with_token(config))


def probe(config: ProbeConfig) -> None:
    """Exit with 0 if the router or worker at this address is ready. For health checks."""
    from expertd.rpc.auth import ClusterAuth
    from expertd.rpc.channels import check_health
    from expertd.rpc.server import LIVE

    check_health(config.address, ClusterAuth.of(derive(AuthConfig, config)), LIVE if config.live else "")


def _restrict_ports(config: PortsConfig) -> None:
    if config.link_ports:
        ports.restrict(*config.link_ports)
