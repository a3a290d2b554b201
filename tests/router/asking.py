"""Requests as the router's service makes them."""

import functools

from expertd.models.spec import read_spec
from expertd.router.codec import decode_generation
from expertd.router.sampling.grammars import Grammars
from expertd.router.served import ServedLanguageModel
from expertd.weights.hub import read_tokenizer_files
from expertd_protos import router_pb2


@functools.cache
def _language(folder):
    spec, files = read_spec(folder), read_tokenizer_files(folder)
    return ServedLanguageModel(
        None, spec.vocab_size, spec.end_tokens, 4096, files, Grammars(files, spec.end_tokens)
    )


def asked(folder, **fields):
    return decode_generation(router_pb2.Generation(**fields), _language(folder))
