"""How providers enforce a token quota. The simulation and the loopback servers share these."""

import random
from collections import deque


class Bucket:
    """It refills evenly, and holds so many seconds of the quota."""

    def __init__(self, per_minute, seconds):
        self.rate = per_minute / 60
        self.left = self.size = self.rate * seconds
        self.then = None

    def take(self, tokens, now):
        """0 if the tokens were there, or else the seconds until they are."""
        self.left = min(self.left + (now - (self.then or now)) * self.rate, self.size)
        self.then = now
        if tokens > self.left:
            return (tokens - self.left) / self.rate
        self.left -= tokens
        return 0


class SlidingWindow:
    def __init__(self, per_minute, seconds):
        self.seconds, self.left, self.taken = seconds, per_minute / 60 * seconds, deque()

    def take(self, tokens, now):
        while self.taken and self.taken[0][0] <= now:
            self.left += self.taken.popleft()[1]
        if tokens > self.left:
            return self.taken[0][0] - now
        self.left -= tokens
        self.taken.append((self.expiry(now), tokens))
        return 0

    def expiry(self, now):
        return now + self.seconds


class FixedWindow(SlidingWindow):
    def expiry(self, now):
        return (now // self.seconds + 1) * self.seconds


def mixed_lengths(rows, max_tokens, seed=0):
    """The input and output tokens of each row. Most prompts are short, and a few 30 times that."""
    rng = random.Random(seed)
    return [
        (min(round(rng.lognormvariate(4.8, 0.9)) + 10, 3000), rng.randint(5, max_tokens // 4))
        for _ in range(rows)
    ]
