"""The routers that a worker serves. The oldest is the leader, which alone places its experts."""


class LeaderElection:
    def __init__(self) -> None:
        self._links: dict[object, str] = {}

    @property
    def leader(self) -> str:
        """An older router's id sorts first."""
        return min(list(self._links.values()), default="")

    def add(self, link: object, router: str) -> None:
        self._links[link] = router

    def remove(self, link: object) -> None:
        del self._links[link]
