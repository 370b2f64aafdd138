"""Limits by address: visitors who have waited for a task lately, and wrong passwords."""

import hashlib

from webcron.core.request_state import RequestState

VISITOR_WAIT_INTERVAL, MAX_VISITORS = 3600, 1000
GUESS_WINDOW, MAX_GUESSES_EACH, MAX_GUESSES = 300, 5, 100


def _hashed(requests: RequestState, address: str) -> str:
    key = requests.secret.encode()[:64]
    return hashlib.blake2b(address.encode(errors="replace"), key=key, digest_size=8).hexdigest()


def waited_recently(requests: RequestState, address: str, now: float) -> bool:
    return abs(now - requests.visitors.get(_hashed(requests, address), 0)) < VISITOR_WAIT_INTERVAL


def record_wait(requests: RequestState, address: str, now: float) -> None:
    recent = [
        pair for pair in requests.visitors.items() if abs(now - pair[1]) < VISITOR_WAIT_INTERVAL
    ]
    requests.visitors = dict([*recent, (_hashed(requests, address), now)][-MAX_VISITORS:])


def may_guess(requests: RequestState, address: str, now: float) -> bool:
    """Counts the guess before it is checked, so that parallel guesses count too."""
    hashed = _hashed(requests, address)
    requests.logins = [pair for pair in requests.logins if abs(now - pair[1]) < GUESS_WINDOW]
    own = sum(guesser == hashed for guesser, _ in requests.logins)
    if own >= MAX_GUESSES_EACH or len(requests.logins) >= MAX_GUESSES:
        return False
    requests.logins.append((hashed, now))
    return True


def clear_guesses(requests: RequestState, address: str) -> None:
    hashed = _hashed(requests, address)
    requests.logins = [pair for pair in requests.logins if pair[0] != hashed]
