"""The invitation, which holds a run and broker credentials but never code, and the co-shuffler's confirmation."""

import json
import re
from ipaddress import ip_address
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from shufflefl_mq.protocol.roles import Role
from shufflefl_mq.protocol.run import Run
from shufflefl_mq.schema import Schema

# Parsers disagree about anything looser, and the validated host must be the one that is connected to.
_URL_PATTERN = re.compile(r"amqps?://(\[[\da-f:.]+\]|([\w-]{1,63}\.)*[\w-]{1,63}\.?)(:\d+)?(/.*)?", re.A | re.I)


def is_loopback(host: str) -> bool:
    """Test whether `host` is `localhost` or a loopback address."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _validate_url(url: str) -> str:
    if set("@?#") & set(url):
        raise ValueError("must hold no login and no query")
    if not url.isprintable() or not _URL_PATTERN.fullmatch(url) or urlsplit(url).port == 0:
        raise ValueError("must look like amqps://HOST:PORT/VHOST")
    return url


BrokerUrl = Annotated[str, Field(max_length=500), AfterValidator(_validate_url)]


def check_plaintext(urls: tuple[str, ...], allow_plaintext: bool) -> None:
    """Raise `ValueError` for an amqp:// URL off loopback, unless `allow_plaintext` is set."""
    for parts in map(urlsplit, urls):
        if parts.scheme == "amqp" and not allow_plaintext and not is_loopback(parts.hostname or ""):
            raise ValueError(
                f"amqp:// would send the broker's password to {parts.hostname} in plaintext; "
                "use amqps://, or set allow_plaintext = true under [broker]"
            )


class Login(Schema):
    """A user of the broker."""

    user: str
    password: str = Field(repr=False)


class BrokerCredentials(Schema):
    """How one role reaches the broker."""

    urls: tuple[BrokerUrl, ...] = Field(min_length=1, max_length=16)
    login: Login
    ca: str | None = None  # PEM text; the system's authorities when absent
    allow_plaintext: bool = False

    @model_validator(mode="after")
    def _check_plaintext(self) -> Self:
        check_plaintext(self.urls, self.allow_plaintext)
        return self


class Confirmation(Schema):
    """The co-shuffler's attestation that the keys with fingerprint `holder` are enrolled in the run of `digest`."""

    format: Literal[1]
    holder: str
    digest: str


class Invitation(Schema):
    """What one directory needs to take part in one run."""

    format: Literal[1]
    role: Role
    holder: str  # the fingerprint of the keys that it is issued to
    digest: str
    broker: BrokerCredentials
    client_login: Login | None = None  # the shuffler's operator passes it on when enrolling clients
    run: Run

    def to_table(self) -> dict[str, Any]:
        """Return the TOML table to write. The run keeps exactly the keys that it was created with."""
        table = self.model_dump(mode="json", exclude_none=True, exclude={"run"})
        return table | {"run": json.loads(self.run.text)}

    @model_validator(mode="after")
    def _check_digest(self) -> Self:
        if self.digest != self.run.digest.hex():
            raise ValueError("a value under [run] or the digest was changed; ask for the invitation again")
        return self
