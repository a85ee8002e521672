"""Estimates of a call's tokens before it is sent, learned from the replies so far."""

from shardwork.connectors.endpoints.calls import Demand, Tokens

_FIRST_TOKENS_PER_BYTE = 1 / 3
_FIRST_OUTPUT_TOKENS = 256
_WEIGHT_OF_THE_PAST = 0.98


class TokenEstimator:
    """One worker's estimates. It needs no tokenizer, so it suits any model."""

    def __init__(self) -> None:
        self._replies = self._bytes = self._input = self._output = 0.0
        self._added_by_server = 0.0

    @property
    def has_learned(self) -> bool:
        return bool(self._replies)

    def expected(self, demand: Demand) -> Tokens:
        if self._replies:
            return Tokens(demand.size * self._input / self._bytes, self._output / self._replies)
        output = _FIRST_OUTPUT_TOKENS if demand.max_output is None else demand.max_output
        return Tokens(demand.size * _FIRST_TOKENS_PER_BYTE, output)

    def at_most(self, demand: Demand) -> Tokens:
        """A token is at least a byte. A server's own prompt, or an image, may add to that."""
        output = self.expected(demand).output if demand.max_output is None else demand.max_output
        # An image's tokens follow its shape too.
        added = self._added_by_server * (2 if demand.pixels else 1)
        return Tokens(demand.size + added, output)

    def learn(self, demand: Demand, used: Tokens) -> None:
        self._replies = _WEIGHT_OF_THE_PAST * self._replies + 1
        self._bytes = _WEIGHT_OF_THE_PAST * self._bytes + max(demand.size, 1)
        self._input = _WEIGHT_OF_THE_PAST * self._input + used.input
        self._output = _WEIGHT_OF_THE_PAST * self._output + used.output
        self._added_by_server = max(self._added_by_server, used.input - demand.size)
