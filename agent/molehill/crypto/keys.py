"""The pseudonym key: keyed hashing of names into tokens, and encryption of files that contain raw names."""

import base64
import hashlib
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import polars as pl

from molehill.config.models import Settings
from molehill.config.secrets import read_secret_file
from molehill.errors import InputError

PERSON_TOKEN_PATTERN = re.compile(r"person-[0-9a-f]{12}")
ENTITY_TOKEN_PATTERN = re.compile(r"(?:host|place)-[0-9a-f]{16}")
NAME_TOKEN_PATTERN = re.compile(r"name-[a-z2-7]{52,}")
MIN_KEY_LENGTH, NONCE_BYTES = 32, 12
GENERATE_KEY_HINT = "`openssl rand -hex 32` generates one"


@dataclass(frozen=True)
class PseudonymKey:
    secret: bytes = field(repr=False)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self | None:
        """Load the key from `settings.privacy`. Return None if pseudonyms are off."""
        privacy = settings.privacy
        if not privacy.pseudonyms:
            return None
        if privacy.key:
            secret = privacy.key.get_secret_value().encode()
        elif not privacy.key_file:
            raise InputError(
                f"privacy.pseudonyms needs privacy.key_file or MOLEHILL_PRIVACY__KEY; {GENERATE_KEY_HINT}."
            )
        elif (path := privacy.key_file.expanduser().resolve()).is_relative_to(settings.data_dir.resolve()):
            raise InputError(
                f"privacy.key_file is {path}, inside data_dir. Store the key apart from the encrypted data."
            )
        else:
            secret = read_secret_file("privacy.key_file", path)
        if len(secret := secret.strip()) < MIN_KEY_LENGTH:
            raise InputError(
                f"The pseudonym key has {len(secret)} characters and needs {MIN_KEY_LENGTH}; {GENERATE_KEY_HINT}."
            )
        return cls(hashlib.sha512(secret).digest())

    @cached_property
    def id(self) -> str:
        """A fingerprint that distinguishes keys and reveals nothing else about them."""
        return self._derive_subkey("id")[:4].hex()

    def tokenize(self, kind: str, text: str) -> str:
        """Return the keyed hash of `text`. `kind` is person, host or place.

        Identifying a token requires both the key and a guess of `text`.
        """
        digest_size, content = 6 if kind == "person" else 8, text.encode(errors="replace")
        digest = hashlib.blake2b(content, key=self.secret, digest_size=digest_size, person=kind.encode())
        return f"{kind}-{digest.hexdigest()}"

    def tokenize_series(self, kind: str, texts: pl.Series) -> pl.Series:
        distinct = (texts := texts.cast(pl.String)).drop_nulls().unique()
        tokens = pl.Series([self.tokenize(kind, text) for text in distinct], dtype=pl.String)
        return texts.replace_strict(distinct, tokens, default=None, return_dtype=pl.String)

    def encrypt_name(self, name: str) -> str:
        """Return a reversible token for a `name` that is not in the registry. It is unlinkable to the person token."""
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        content = name.encode(errors="replace")
        ciphertext = AESSIV(self._derive_subkey("names")).encrypt(content.ljust(len(content) // 16 * 16 + 16), None)
        return "name-" + base64.b32encode(ciphertext).decode().rstrip("=").lower()

    def decrypt_name(self, token: str) -> str | None:
        """Return the name in a token from `encrypt_name`, or None if this key cannot decrypt it."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESSIV

        text = token.removeprefix("name-").upper()
        try:
            return (
                AESSIV(self._derive_subkey("names"))
                .decrypt(base64.b32decode(text + "=" * (-len(text) % 8)), None)
                .decode()
                .rstrip()
            )
        except InvalidTag, ValueError:
            return None

    def encrypt(self, content: bytes) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        nonce = os.urandom(NONCE_BYTES)
        return nonce + AESGCM(self._derive_subkey("files")).encrypt(nonce, content, None)

    def decrypt(self, ciphertext: bytes) -> bytes | None:
        """Return the plaintext, or None if `ciphertext` was encrypted with another key."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            return AESGCM(self._derive_subkey("files")).decrypt(
                ciphertext[:NONCE_BYTES], ciphertext[NONCE_BYTES:], None
            )
        except InvalidTag:
            return None

    def _derive_subkey(self, purpose: str) -> bytes:
        return hashlib.blake2b(key=self.secret, digest_size=32, person=purpose.encode()).digest()


def require_same_key(location: object, stored_key_id: str | None, key: PseudonymKey | None) -> None:
    """Raise InputError if `location` was written with another key than `key`: one person would get two tokens."""
    if stored_key_id != (current_key_id := key.id if key else None):
        stored_mode, current_mode = (
            f"with the key {id_}" if id_ else "with pseudonyms off" for id_ in (stored_key_id, current_key_id)
        )
        raise InputError(
            f"{location} was written {stored_mode}, and Molehill now runs {current_mode}. Nothing was changed. "
            "Put `privacy` back as it "
            "was or, to change over, delete `molehill-*`, name a new data_dir, and repeat every hold and forget."
        )
