"""Why a solve failed, in words. This runs on the host, and only on failure."""

from relent._reweighting.messages.error import explain
