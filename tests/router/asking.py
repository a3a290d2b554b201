"""Requests as the router's service makes them."""

import functools

from expertd.models.hub import read_tokenizer_files
from expertd.models.spec import read_spec
from expertd.router.grammars import Grammars
from expertd.router.messages import decode_generation
from expertd.router.served import Language
from expertd_protos import router_pb2


@functools.cache
def _language(folder):
    spec, files = read_spec(folder), read_tokenizer_files(folder)
    return Language(spec, None, files, 4096, Grammars(files, spec.end_tokens))


def asked(folder, **fields):
    return decode_generation(router_pb2.Generation(**fields), _language(folder))
