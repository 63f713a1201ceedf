"""Subscribers' passwords, which platforms hold only as salted hashes (PBKDF2, RFC 8018)."""

import hashlib
import hmac
import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from flowsig.nslp.model import Fpr, Fpro, Pm
from flowsig.pm import arguments as a
from flowsig.pm.module import PmError

CLEAR, HASHED = "USER", "HASHED_USER"
"""The keywords of users.

An earlier release refuses the second, so it takes no hash for a password.
"""
HIDDEN = "*"
"""Shown for a password that an earlier release has stored in clear. Nothing matches it."""
ROUNDS = 4096
"""PBKDF2's rounds. They are few, because each login costs the worker, which all tenants share."""
MAX_IN_CLEAR = 4096

_HASH = re.compile(r"pbkdf2-sha256:([1-9]\d{0,4}):((?:[0-9a-f]{2}){8,32}):([0-9a-f]{64})")
_COMMENT_OR_QUOTED = re.compile(rf"({a.COMMENT}|#[^\r\n]*)|{a.QUOTED}", re.S)

Check = Callable[[bytes], bool]


def check_of_clear(password: bytes) -> Check:
    return lambda given: hmac.compare_digest(given, password)


def check_of_hash(text: str) -> Check:
    if text == HIDDEN:
        return lambda _: False
    if not (found := _HASH.fullmatch(text)):
        raise PmError("expected a name, and pbkdf2-sha256:ROUNDS:SALT:HASH in hexadecimal")
    rounds, salt, wanted = int(found[1]), bytes.fromhex(found[2]), bytes.fromhex(found[3])
    return lambda given: hmac.compare_digest(_derived(given, salt, rounds), wanted)


def _derived(password: bytes, salt: bytes, rounds: int) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", password, salt, rounds)


def cut_short(text: str, keyword: str = CLEAR) -> str:
    """Why a password is not what it seems: a comment starts in the middle of it."""

    def masked(found: re.Match[str]) -> str:
        return ("\0" if found[1] else " ") + "\n" * found[0].count("\n")

    lines = _COMMENT_OR_QUOTED.sub(masked, text).split("\n")
    for number, line in enumerate(lines, 1):
        for before in line.split("\0")[:-1]:
            argument = before.rpartition(",")[2].lstrip()
            if argument.startswith(keyword) and argument[-1:].strip():
                return f"line {number}: a comment starts within a password; put that in quotes"
    return ""


def split(text: str) -> list[str]:
    """Splits a configuration.

    Its error quotes nothing, as errors are logged and may hold a password.
    """
    try:
        return a.split(text, lines=True)
    except PmError:
        raise PmError('a quote is never closed, or is not a straight one (")') from None


def surplus(count: int) -> str:
    """Says why a head will not hash so many passwords for one request, or returns nothing."""
    if count <= MAX_IN_CLEAR:
        return ""
    cause = f"{count} passwords are too many to hash; the limit is {MAX_IN_CLEAR}"
    return f"{cause}, but `svcmgrd apply` sends hashes"


def in_clear(fpr: Fpr) -> int:
    """Counts the passwords that `hashed` would replace."""
    fpros = fpr.all_fpros
    configs = {pm.config for fpro in fpros for pm in fpro.pms if pm.type == "BRAS"}
    return sum(_is_login(words) for config in configs for _, words in _lines(config))


def hashed(fpr: Fpr, tenant: str, service: str) -> Fpr:
    """Returns the FPR with its passwords hashed.

    The salt follows from the names, so that the same file gives the same FPR again.
    """

    def line(text: str, words: list[str]) -> str:
        if not _is_login(words):
            return text
        _, user, password = words
        if not _HASH.fullmatch(password):
            salt = hashlib.sha256(repr((tenant, service, a.data(user))).encode()).digest()[:12]
            derived = _derived(a.data(password), salt, ROUNDS)
            password = f"pbkdf2-sha256:{ROUNDS}:{salt.hex()}:{derived.hex()}"
        return f"{HASHED} {user} {password}"

    # The head refuses such a one, and has to see it as it was written.
    return _with_configs(fpr, lambda text: text if cut_short(text) else _edited(text, line))


def hidden(fpr: Fpr) -> Fpr:
    """Returns the FPR with HIDDEN for each password that is in clear, so that it can be shown."""
    return _with_configs(fpr, hidden_in)


def hidden_in(config: str) -> str:
    def line(text: str, words: list[str]) -> str:
        return " ".join((HASHED, *words[1:2], HIDDEN)) if words[0] == CLEAR else text

    return _edited(config, line)


def _is_login(words: list[str]) -> bool:
    return words[0] == CLEAR and len(words) == 3 and len(a.data(words[2])) <= 255


def _lines(config: str) -> Iterator[tuple[str, list[str]]]:
    try:
        return ((each, a.words(each)) for each in a.split(config, lines=True))
    except PmError:
        # Its platform says what is wrong with it.
        return iter(())


def _edited(config: str, line: Callable[[str, list[str]], str]) -> str:
    before = list(_lines(config))
    after = [line(*each) for each in before]
    return config if after == [text for text, _ in before] else "\n".join(after)


def _with_configs(fpr: Fpr, edit: Callable[[str], str]) -> Fpr:
    done: dict[str, str] = {}

    def pm(each: Pm) -> Pm:
        if each.config not in done:
            done[each.config] = edit(each.config)
        return replace(each, config=done[each.config])

    def fpro(each: Fpro) -> Fpro:
        if all(own.type != "BRAS" for own in each.pms):
            return each
        return replace(each, pms=tuple(pm(e) if e.type == "BRAS" else e for e in each.pms))

    standbys = tuple(replace(each, fpro=fpro(each.fpro)) for each in fpr.standbys)
    return replace(fpr, fpros=tuple(map(fpro, fpr.fpros)), standbys=standbys)
