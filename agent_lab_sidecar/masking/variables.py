"""Decides which values of named variables are secrets."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple
from urllib.parse import unquote

from .secret_patterns import DUMMY_VALUE

type Variable = tuple[str, str]

_MIN_LENGTH = 8
_SECRET_NAME = re.compile(
    r"(?:^|_)(?:PAT|PASS|PWD(?<!^PWD)|AUTH|DSN|COOKIE)$|(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL)S?(?:_|\d|$)"
)
_NON_SECRET_NAME = re.compile(
    r"PUBLIC|PUBLISHABLE|_(?:FILE|PATH|DIR|URL|URI|ENDPOINT|HOST|NAME|TYPE|ENV|HEADER|BACKEND|STORE|REGION|USER)$"
    r"|^GIT_CONFIG_KEY|^GPG_KEY$|(?:MAX|CACHE|PARTITION|SORT|PRIMARY)_\w*(?:KEY|TOKENS)$"
)
_REFERENCE = r"(?:~|\.{1,2}|[A-Za-z]:|/[\w.-]{1,12})[/\\].*|\$\{?\w+\}?"
_ORDINARY_VALUE = re.compile(rf"{DUMMY_VALUE}|\d{{1,9}}|{_REFERENCE}")
_URL_PASSWORD = re.compile(r"://[^\s/:@]*:([^\s/@]+)@")

# The rules below apply to key files only, where a value is more likely to be a secret than in the environment.
_PASSWORD_NAME = re.compile(
    r"(?:PASSWORD|PASSWD|PASSPHRASE|SECRET|(?<!BY)(?<!COM)PASS|(?<!^)PWD|(?:^|_)(?:PW|PIN|PASSCODE|SALT|PEPPER|PSK|MNEMONIC)"
    r"|(?:API|ACCESS|PRIVATE|ENCRYPTION|SIGNING|MASTER|AUTH|LICENSE|APP)_?KEY)S?(?:_|\d|$)|TOKEN$"
)
"""Any value is a secret. Under a name that only `_SECRET_NAME` matches, such as STORAGE_KEY, a bare word is not."""
_SETTING_NAME = re.compile(
    r"(?:^|_)(?:TTL|TIMEOUT|EXPIR[A-Z_]*|LIFETIME|DURATION|AGE|DAYS|HOURS|MINUTES|SECONDS|LENGTH|SIZE|LIMIT|COUNT|ROUNDS"
    r"|ALG|ALGORITHM|HASHER|METHOD|MODE|FORMAT|PREFIX|ISSUER|AUDIENCE|SCOPES?|PROVIDER|DRIVER|DOMAIN|ENABLED|REQUIRED"
    r"|POLICY|VERSION|MODEL|USERNAME|EMAIL|FILE|PATH|DIR|HOST|NAME|TYPE|ENV|HEADER|BACKEND|STORE|REGION|USER)$"
)
_IDENTIFIER_NAME = re.compile(r"PUBLIC|PUBLISHABLE|(?:^|_)(?:ID|UUID|GUID|SHA\d*|COMMIT|DIGEST|TAG|BUCKET|IMAGE)$")
_TEMPLATE_VALUE = re.compile(
    rf"{DUMMY_VALUE}|(?i:true|false|yes|no|on|off|null|none|basic|bearer|todo|x+|\*+|(?:your|change|replace)[\W_].*)"
    r"|[01]|<.*>|.{0,8}\.\.\.|\$\{.*\}|\$[A-Z_]+|\$\(.*\)|(?:~|\.{1,2}|[A-Za-z]:)?[/\\][a-z_.-]+[/\\][\w./\\-]*"
    r"|[\w./\\-]+\.(?:json|pem|key|p12|pfx|crt|jks|txt|ya?ml)"
)
_ORDINARY_WORDS = re.compile(r"\d+|[A-Za-z]{1,15}|[A-Za-z -]+[ -][A-Za-z]+|[A-Za-z\d-]*[_./:][\w./:-]*")
_SHELL_DEFAULT = re.compile(r"\$\{\w+:?[-=](.+)\}")
_URL_ORIGIN = re.compile(r"[\w+.:-]+://(?:\S*@)?[^\s/?;]*")
# People leave `@` and `/` in a password unescaped, and a Go DSN has no scheme.
_LOGIN = re.compile(r"(?:[\w+.:-]+://)?+([^\s/:@=]*)(?::(?!\d{2,5}[/?])(\S+))?@")
_PARAMETER = re.compile(r"(?:^|[;,&? ])([A-Za-z_][\w-]*)=([^;,& ]+)")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class Secrets(NamedTuple):
    """The secrets that a masker replaces in addition to those that match a pattern."""

    values: frozenset[str] = frozenset()
    """Masked wherever they occur."""
    assignments: frozenset[Variable] = frozenset()
    """Masked only after their name, because the value alone is ordinary text too."""


def get_environment_secrets(environment: Mapping[str, str]) -> list[str]:
    """Return the secret variables' values and the URL passwords in `environment`, except short or ordinary ones."""
    values = []
    for name, value in environment.items():
        if _SECRET_NAME.search(name.upper()) and not _NON_SECRET_NAME.search(name.upper()):
            values.append(value.strip())
        values += _URL_PASSWORD.findall(value)
    return sorted({value for value in values if len(value) >= _MIN_LENGTH and not _ORDINARY_VALUE.fullmatch(value)})


def classify_variables(variables: Iterable[Variable], paths: Iterable[str] = ()) -> Secrets:
    """Select the secrets among the `variables` of key files.

    A word that is also a user or database name, or occurs in one of `paths`, is masked only after its own name:
    replacing it everywhere would damage paths, and the context would disclose it.
    """
    secrets: set[Variable] = set()
    ordinary_texts = [*paths]
    for name, value in variables:
        secrets.update(_find_secrets(name, value.strip()))
        if re.search(r"(?i:user|name|db|database)$", name) and re.fullmatch(r"[\w.-]+", value):
            ordinary_texts.append(value)
    ordinary_text = "\n".join(ordinary_texts)
    values = {value for _, value in secrets if is_distinctive(value) and value not in ordinary_text}
    return Secrets(frozenset(values), frozenset(secret for secret in secrets if secret[0] and secret[1] not in values))


def is_random_token(token: str) -> bool:
    """Return whether `token` switches between digits, lower case and capitals more often than a name does."""
    chunks = re.findall(r"[A-Za-z\d]+", token)
    switch_count = len(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", token)) - len(chunks)
    return len(token) >= 16 and (switch_count * 5 >= max(sum(map(len, chunks)), 16) or bool(_UUID.search(token)))


def _find_secrets(name: str, value: str) -> Iterator[Variable]:
    value = match[1] if (match := _SHELL_DEFAULT.fullmatch(value)) else value
    if not value or _TEMPLATE_VALUE.fullmatch(value):
        return
    normalized_name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).upper()
    is_setting, origin, login = _SETTING_NAME.search(normalized_name), _URL_ORIGIN.match(value), _LOGIN.match(value)
    if login and login[2] and not _TEMPLATE_VALUE.fullmatch(login[2]):
        yield from ((login[1], password) for password in (login[2], unquote(login[2])))
    if origin:
        # A webhook or a DSN has its token in the path or as the user name.
        yield from _find_random_tokens(f"{login[1] if login else ''} {value[origin.end() :]}", r"[\w-]+")
    elif not is_setting and _is_secret_by_name(normalized_name, value):
        yield name, value
        if "\n" in value:
            yield from _find_random_tokens(value, r".+")
        elif normalized_name.endswith("AUTH") and (match := re.fullmatch(r"(\w+)[/:](.+)", value)):
            yield match[1], match[2]
    elif not (is_setting or _IDENTIFIER_NAME.search(normalized_name)):
        yield from _find_random_tokens(value, r"[\w+/.~-]+")
    for parameter_name, parameter_value in _PARAMETER.findall(value):
        if "=" not in parameter_value.rstrip("="):
            yield from _find_secrets(parameter_name, parameter_value)


def _is_secret_by_name(normalized_name: str, value: str) -> bool:
    if _PASSWORD_NAME.search(normalized_name) or (normalized_name.endswith("AUTH") and re.search("[/:]", value)):
        return True
    is_ordinary = _ORDINARY_WORDS.fullmatch(value) and not is_random_token(value)
    return bool(_SECRET_NAME.search(normalized_name)) and not (is_ordinary or _NON_SECRET_NAME.search(normalized_name))


def _find_random_tokens(text: str, token_pattern: str) -> list[Variable]:
    return [("", token) for token in re.findall(token_pattern, text) if is_random_token(token)]


def is_distinctive(value: str) -> bool:
    """Return whether `value` is unlikely to occur in ordinary text, as `hunter2` is and `8080` or `apple` is not."""
    return len(value) >= _MIN_LENGTH or (len(value) >= 6 and not value.isalpha() and not value.isdigit())
