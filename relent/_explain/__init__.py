"""Why a solve failed, in words. This runs on the host, and only on failure."""

from relent._explain.error import explain

__all__ = ["explain"]
