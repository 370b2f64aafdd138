"""Limits by address: who has carried a task lately, and who keeps guessing the password."""

import hashlib

from webcron.core.models import RequestState

EXEMPT_FOR, MAX_EXEMPT = 3600, 1000
GUESS_WINDOW, GUESSES_EACH, GUESSES_IN_ALL = 300, 5, 100


def _hashed(notes: RequestState, address: str) -> str:
    key = notes.secret.encode()[:64]
    return hashlib.blake2b(address.encode(errors="replace"), key=key, digest_size=8).hexdigest()


def is_exempt(notes: RequestState, address: str, now: float) -> bool:
    return abs(now - notes.visitors.get(_hashed(notes, address), 0)) < EXEMPT_FOR


def exempt(notes: RequestState, address: str, now: float) -> None:
    recent = [pair for pair in notes.visitors.items() if abs(now - pair[1]) < EXEMPT_FOR]
    notes.visitors = dict([*recent, (_hashed(notes, address), now)][-MAX_EXEMPT:])


def may_guess(notes: RequestState, address: str, now: float) -> bool:
    """Counts the guess before it is checked, so that parallel ones can't slip through."""
    who = _hashed(notes, address)
    notes.logins = [pair for pair in notes.logins if abs(now - pair[1]) < GUESS_WINDOW]
    own = sum(guesser == who for guesser, _ in notes.logins)
    if own >= GUESSES_EACH or len(notes.logins) >= GUESSES_IN_ALL:
        return False
    notes.logins.append((who, now))
    return True


def forgive(notes: RequestState, address: str) -> None:
    who = _hashed(notes, address)
    notes.logins = [pair for pair in notes.logins if pair[0] != who]
