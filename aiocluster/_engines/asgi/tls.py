"""ASGI's TLS extension: what a scope says of the connection's security."""

import functools
import re
import ssl
from typing import Any

_VERSIONS = {"TLSv1.2": 0x0303, "TLSv1.3": 0x0304}
_SHORT_NAMES = {
    "commonName": "CN",
    "localityName": "L",
    "stateOrProvinceName": "ST",
    "organizationName": "O",
    "organizationalUnitName": "OU",
    "countryName": "C",
    "streetAddress": "STREET",
    "domainComponent": "DC",
    "userId": "UID",
}
_TO_ESCAPE = re.compile(r'["+,;<>\\]|\A[ #]| \Z')


def describe(session: ssl.SSLObject) -> dict[str, Any]:
    cipher, certificate = session.cipher(), session.getpeercert(binary_form=True)
    return {
        "server_cert": None,  # The ssl module cannot give it.
        "client_cert_chain": [ssl.DER_cert_to_PEM_cert(certificate)] if certificate else [],
        "client_cert_name": _subject(session.getpeercert()) if certificate else None,
        "tls_version": _VERSIONS.get(session.version() or ""),
        "cipher_suite": cipher and _cipher_numbers(session.context).get(cipher[0]),
    }


def _subject(certificate: Any) -> str:
    """As RFC 4514 writes it, so that a value cannot pass for another attribute."""

    def attribute(name: str, value: str) -> str:
        escaped = _TO_ESCAPE.sub(r"\\\g<0>", value).replace("\0", r"\00")
        return f"{_SHORT_NAMES.get(name, name)}={escaped}"

    parts = reversed(certificate["subject"])
    return ",".join("+".join(attribute(*pair) for pair in part) for part in parts)


@functools.cache
def _cipher_numbers(context: ssl.SSLContext) -> dict[str, int]:
    return {cipher["name"]: cipher["id"] & 0xFFFF for cipher in context.get_ciphers()}
