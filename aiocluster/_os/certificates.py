"""The server's TLS context, from the files that the settings name."""

import os
import ssl
from typing import NoReturn

from .._errors import SettingsError
from .._settings import Settings


def load_context(settings: Settings) -> ssl.SSLContext | None:
    if settings.certfile is None:
        return None
    for name in ("certfile", "keyfile", "client_ca"):
        if path := getattr(settings, name):
            try:  # OpenSSL's own error does not say which file it is.
                open(path, "rb").close()
            except OSError as error:
                raise SettingsError(f"Cannot read {name} {path!r}: {error.strerror}.") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # TLS 1.2 and later.
    context.options |= ssl.OP_NO_RENEGOTIATION  # So that a write never has to wait for a read.
    context.set_alpn_protocols(["http/1.1"])
    chain = os.fspath(settings.certfile)
    key = os.fspath(settings.keyfile or chain)

    def refuse_to_prompt() -> NoReturn:
        raise SettingsError(f"The key in {key!r} is encrypted. Decrypt it with `openssl pkey`.")

    try:
        context.load_cert_chain(chain, key, password=refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise SettingsError(
                f"The key in {key!r} does not match the certificate in {chain!r}."
            ) from None
        raise SettingsError(
            f"Cannot use the certificate in {chain!r} with the key in {key!r}: "
            f"{error.reason or 'one is missing, or is not PEM'}."
        ) from None
    if settings.client_ca is not None:
        try:
            context.load_verify_locations(settings.client_ca)
        except ssl.SSLError:
            raise SettingsError(
                f"{os.fspath(settings.client_ca)!r} holds no PEM certificate."
            ) from None
        optional = settings.client_cert == "optional"
        context.verify_mode = ssl.CERT_OPTIONAL if optional else ssl.CERT_REQUIRED
    return context
