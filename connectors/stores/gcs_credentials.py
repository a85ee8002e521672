"""What a failure to get Google credentials means: an outage of their server, or a refusal."""

import json
import os
import re
from contextlib import suppress

from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError, TransportError

from shardwork.connectors.errors import FatalError, StoreError
from shardwork.connectors.stores.driver import is_transient_status
from shardwork.connectors.stores.metadata_server import gce_may_have_credentials

_TRANSIENT_CODES = ("internal_failure", "server_error", "temporarily_unavailable")
# What a proxy or a load balancer says in the token server's place.
_GATEWAY_REPLY = re.compile(r"\A\s*(<|\Z)|gateway|unavailable|upstream", re.IGNORECASE)


def credentials_error(error: GoogleAuthError) -> Exception:
    """The error to raise for one of google-auth's."""
    if isinstance(error, DefaultCredentialsError):
        if not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") and gce_may_have_credentials():
            return StoreError("unavailable", "The metadata server gives no credentials.")
        return FatalError(
            f"{error} Set Google credentials or, for a public bucket, `anonymous: true` for its "
            "prefix in the job's `storage`."
        )
    reason = " ".join(str(error.args[0] if error.args else error).split())[:300]
    if _is_outage(error):
        return StoreError("unavailable", f"The token server is failing. {reason}")
    return FatalError(f"{reason.rstrip('.')}. Check the Google credentials.")


def _is_outage(error: GoogleAuthError) -> bool:
    """`retryable` is not enough: it is unset for a timeout, a 502, and all federated tokens."""
    failure = error.__cause__ if isinstance(error.__cause__, TransportError) else error
    # The last argument is the reply or its body, where there was one.
    reply = failure.args[-1] if failure.args else None
    if isinstance(failure, TransportError):
        return is_transient_status(getattr(reply, "status", 503))
    if error.retryable:
        return True
    if isinstance(reply, str):
        with suppress(ValueError):
            reply = json.loads(reply)
    if not isinstance(reply, dict):
        return isinstance(reply, str) and _GATEWAY_REPLY.search(reply) is not None
    code = reply.get("error")
    if isinstance(code, dict):
        code = code.get("code")
    return is_transient_status(code) if isinstance(code, int) else code in _TRANSIENT_CODES
