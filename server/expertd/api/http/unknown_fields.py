"""What becomes of a field that no body declares: it is refused, or ignored and reported."""

import logging
import re
from urllib.parse import quote

from expertd.api.http import records
from expertd.api.http.errors import invalid
from expertd.api.http.transport import encode
from expertd.api.protocols.fields import Body

log = logging.getLogger("expertd.api")
_MAX_REPORTED, _MAX_LOGGED, _LONGEST = 16, 1024, 100


class UnknownFields:
    """Clients add fields with each release, and few of them matter to a local model."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._logged = set[str]()

    def check(self, body: Body) -> None:
        """Raises for a field that would change the answer, and if strict, for any."""
        ignored = dict[str, None]()
        for path, noop_values in body.undeclared():
            if noop_values is not None or self._strict:
                values = " or ".join(encode(value).decode() for value in noop_values or ())
                problem = f"supports only the value {values}" if values else "does not support it"
                raise invalid(path[:200], f"this server {problem}", "unsupported_parameter")
            if len(ignored) < _MAX_REPORTED:
                ignored[quote(re.sub(r"\[\d+\]", "[]", path[:_LONGEST]), "[]") or '""'] = None
        records.current.get().ignored = list(ignored)
        for name in ignored:
            if name not in self._logged and len(self._logged) < _MAX_LOGGED:
                self._logged.add(name)
                log.warning("the request field %s is unknown, and is ignored", name)
