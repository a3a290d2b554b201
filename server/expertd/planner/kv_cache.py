"""Shares the KV cache's budget between its three kinds of state."""

from dataclasses import dataclass, field

from expertd.models.state import PoolSizes, StateSizes, blocks_for, window_blocks_for
from expertd_kernels import BLOCK_TOKENS

MAX_RUNNING = 256  # sequences in a step
MODEST_CONTEXT, MODEST_SEQUENCES = 32768, 3  # the KV cache that is worth offloading experts for
USUAL_SEQUENCES = 16


@dataclass(frozen=True)
class CacheSizes:
    """Blocks grow with the context. Windows and recurrent state are bounded, and grow with the sequences."""

    state: StateSizes = field(default_factory=StateSizes)
    context: int = 0
    max_batch_tokens: int = 0

    def bytes_for(self, tokens: int) -> int:
        """The least that one sequence of that length can run with."""
        return self.block_bytes(tokens) + self.bounded_bytes(1, tokens)

    def budget_for(self, tokens: int, bounded: int) -> int:
        """One that `pools` divides into so many tokens, and at least so many bytes of bounded state."""
        blocks = self.block_bytes(tokens)
        return blocks + max(bounded, min(self.bounded_bytes(MAX_RUNNING, self.context), blocks // 3))

    def block_bytes(self, tokens: int) -> int:
        return blocks_for(tokens) * BLOCK_TOKENS * self.state.full

    def bounded_bytes(self, sequences: int, context: int) -> int:
        return self._window_bytes(sequences, context) + self._slots(sequences) * self.state.recurrent

    def longest(self, budget: int) -> int:
        """The context that a budget allows, if none is asked for."""
        pools = self.pools(budget, None)
        fits_a_window = pools.window_blocks * BLOCK_TOKENS * self.state.windowed >= self._window_bytes(
            1, self.context
        )
        return min(self.context, BLOCK_TOKENS * (pools.blocks if fits_a_window else min(pools[:2])))

    def pools(self, budget: int, max_model_len: int | None) -> PoolSizes:
        """In turn: a few sequences, a modest context, the usual sequences, the whole context, and both."""
        context, state = max_model_len or self.context, self.state

        def bounded(sequences: int) -> int:
            return self.bounded_bytes(sequences, context)

        share = max(
            min(bounded(MODEST_SEQUENCES), budget // 2),
            min(bounded(MAX_RUNNING), budget // 4),  # small windows are cheap to keep for many prefixes
            min(bounded(USUAL_SEQUENCES), budget - self.block_bytes(min(context, MODEST_CONTEXT))),
            min(
                bounded(MAX_RUNNING),
                budget - self.block_bytes(context),
                budget // 2 if state.full else budget,
            ),
        )
        share = min(max(share, bounded(1)), budget - self.block_bytes(max_model_len or 1))
        one_window = BLOCK_TOKENS * window_blocks_for(state.window, self.max_batch_tokens)
        if state.windowed and budget < self.bytes_for(min(one_window, context)):  # so the context is shorter
            blocks = (budget - 2 * state.recurrent) // (BLOCK_TOKENS * (state.full + state.windowed))
            return PoolSizes(blocks, blocks, 2 if state.recurrent else 0)
        window_bytes = self._window_bytes(1, context) if state.recurrent else share
        window_blocks = window_bytes // (BLOCK_TOKENS * state.windowed) if state.windowed else 0
        slots = (share - window_bytes) // state.recurrent if state.recurrent else 0
        rest = budget - window_blocks * BLOCK_TOKENS * state.windowed - slots * state.recurrent
        blocks = rest // (BLOCK_TOKENS * state.full) if state.full else MAX_RUNNING * blocks_for(context)
        return PoolSizes(blocks, window_blocks, slots)

    def _window_bytes(self, sequences: int, context: int) -> int:
        """One of them may be in mid-prompt."""
        prefilling, decoding = (
            min(window_blocks_for(self.state.window, chunk), blocks_for(context))
            for chunk in (self.max_batch_tokens, 1)
        )
        return (prefilling + (sequences - 1) * decoding) * BLOCK_TOKENS * self.state.windowed

    @staticmethod
    def _slots(sequences: int) -> int:
        """A step takes two for each, and the others keep its snapshots."""
        return 2 if sequences == 1 else 5 * sequences
