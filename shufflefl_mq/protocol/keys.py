"""A party's key. One Ed25519 key signs, and converts to the X25519 key of libsodium's box."""

import hashlib
import os
from collections.abc import Iterable, Sequence

from nacl import bindings
from nacl.exceptions import CryptoError
from nacl.signing import SigningKey, VerifyKey

KEY_BYTES = 32


class Identity:
    """An Ed25519 key pair, from `seed` or else newly generated."""

    def __init__(self, seed: bytes | None = None) -> None:
        self.seed = os.urandom(KEY_BYTES) if seed is None else seed
        self._signing_key = SigningKey(self.seed)
        self.public_key = bytes(self._signing_key.verify_key)

    def sign(self, message: bytes) -> bytes:
        """Return the detached signature of `message`."""
        return self._signing_key.sign(message).signature

    def derive_shared_key(self, peer_key: bytes) -> bytes:
        """Derive the box key between this party and `peer_key`. Both sides derive the same key."""
        secret = bindings.crypto_sign_ed25519_sk_to_curve25519(self.seed + self.public_key)
        return bindings.crypto_box_beforenm(bindings.crypto_sign_ed25519_pk_to_curve25519(peer_key), secret)


def is_signed_by(public_key: bytes, message: bytes, signature: bytes) -> bool:
    """Test whether `signature` is valid for `message` under `public_key`."""
    try:
        VerifyKey(public_key).verify(message, signature)
    except CryptoError:
        return False
    return True


def is_public_key(key: bytes) -> bool:
    """Test whether `key` is a valid Ed25519 point."""
    return len(key) == KEY_BYTES and bindings.crypto_core_ed25519_is_valid_point(key)


def are_keys_distinct(public_keys: Sequence[bytes]) -> bool:
    """Test whether the keys are distinct as X25519 keys: two Ed25519 keys can convert to the same one."""
    return len(set(map(bindings.crypto_sign_ed25519_pk_to_curve25519, public_keys))) == len(public_keys)


def compute_fingerprint(public_keys: Iterable[bytes]) -> str:
    """Hash a set of keys, in any order, so that an invitation matches only one state directory."""
    return hashlib.sha256(b"".join(sorted(set(public_keys)))).hexdigest()
