"""Rate limiting and retries for calls to endpoints, the same for every service.

`coordinator` divides the cluster's quota among the workers, and `adaptive` estimates that quota
where the job gives none. On each worker, `limiter` holds calls to the worker's share,
`caller` makes each attempt, and `retrying_client` retries those that fail. Its evidence on whose
fault that is comes from the worker's `history` of calls, and from `controls`.

Where calls have a price or a token count, the limiter also asks its `meter`. That paces them within
the quota of `tokens`, by its `estimates`, and keeps an `account` within the `budget`.
"""
