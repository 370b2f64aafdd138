"""Which deploy runs the tasks, while an old one and a new one share a store."""

from webcron.core.request_state import Caller, RequestState

MAX_HIT_PATHS = 6


def note_hit(requests: RequestState, caller: Caller) -> None:
    """Let the hit's deploy take over."""
    others = [path for path in requests.hit_paths if path != caller.deploy.path]
    requests.hit_paths = [*others, caller.deploy.path][-MAX_HIT_PATHS:]
    take_over(requests, caller)


def take_over(requests: RequestState, caller: Caller) -> None:
    if requests.deploy != caller.deploy:
        requests.deploy, requests.deploy_since = caller.deploy, caller.called_at


def is_replaced(requests: RequestState, caller: Caller, now: float) -> bool:
    """Whether another deploy has taken over since the call."""
    return caller.called_at < requests.deploy_since <= now and requests.deploy != caller.deploy
