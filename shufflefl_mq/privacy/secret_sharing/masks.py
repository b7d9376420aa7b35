"""The XOR mask that hides a report's row from the shuffler. Only the client and the co-shuffler can compute it."""

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from shufflefl_mq.privacy.random.keystream import Keystream, derive_key

NONCE_BYTES = 16
_MAX_GCM_BYTES = 1 << 14


def derive_mask_key(
    shared_key: bytes, client_key: bytes, coshuffler_key: bytes, digest: bytes, version: int, nonce: bytes
) -> bytes:
    """Derive the key of one report's mask. `shared_key` is the box key of `client_key` and `coshuffler_key`."""
    return derive_key("mask", shared_key, client_key, coshuffler_key, digest, version.to_bytes(4), nonce)


def apply_mask(row: bytes, key: bytes, offset: int = 0) -> bytes:
    """Mask `row` by XOR with the keystream of `key` from `offset` on. A row of zeros gives the mask itself."""
    if offset + len(row) <= _MAX_GCM_BYTES:
        # GCM encrypts with the same stream. It is slower for each byte, but far quicker to set up.
        return AESGCM(key).encrypt(bytes(12), bytes(offset) + row, None)[offset : offset + len(row)]
    return Keystream(key, offset).xor(row)
